"""What the dispatch knows of a kernel."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.target import Target


@dataclasses.dataclass(frozen=True)
class Backend[Spec, Config]:
    name: str
    needs: Feature
    why_not: Callable[[Spec, Target], str | None]  # Completes "the ... kernel".
    config: Callable[[Spec, Target], Config]  # A pure heuristic, which gives a frozen dataclass.
    run: Callable[[Spec, Target, Config], Mapping[str, jax.Array]]
    self_test: Callable[[Spec, Target, Config], str | None] = lambda *_: None  # What is wrong with it as built here.
    # A back end that is the fastest for one kind of call alone is passed over for any other, and owes no reason.
    applies: Callable[[Spec, Target], bool] = lambda *_: True

    def after(self, prepare: Callable[[Spec, Target], Spec]) -> "Backend[Spec, Config]":
        """The same back end, for calls that `prepare` must change first."""

        def prepared(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda spec, target, *rest: function(prepare(spec, target), target, *rest)

        names = "why_not", "config", "run", "self_test", "applies"
        functions: dict[str, Any] = {name: prepared(getattr(self, name)) for name in names}
        return dataclasses.replace(self, **functions)
