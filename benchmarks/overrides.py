"""Carries `--config` to each thread that traces our kernels, since `tuning.override` is thread-local."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

type Config = Mapping[str, Any]

_ACTIVE: contextvars.ContextVar[Config | None] = contextvars.ContextVar("config", default=None)


@contextlib.contextmanager
def applied(config: Config | None) -> Iterator[None]:
    """In this thread, and in the tasks that it gives to a `CompilePool`."""
    if not config:
        yield
        return
    from jax_hopper.ops import tuning

    token = _ACTIVE.set(config)
    try:
        with tuning.override(config):
            yield
    finally:
        _ACTIVE.reset(token)


class CompilePool(ThreadPoolExecutor):
    """Every suite compiles in one of these. A plain pool's threads would silently trace the defaults."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        config = _ACTIVE.get()

        def task() -> Any:
            with applied(config):
                return function(*arguments, **options)

        return super().submit(task)
