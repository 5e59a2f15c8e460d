"""Runs work in a process of its own, which has the GPU's memory to itself, and whose crash loses no earlier result."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any


def _send(pipe: Connection, produce: Callable[..., Iterable[Any]], *arguments: Any) -> None:
    for result in produce(*arguments):
        pipe.send(result)


def results[Result](produce: Callable[..., Iterable[Result]], *arguments: Any) -> Iterator[Result]:
    """Each as soon as it is made. After the last, it raises `ChildProcessError` if the child ended badly."""
    context = multiprocessing.get_context("spawn")
    receiving, sending = context.Pipe(duplex=False)
    process = context.Process(target=_send, args=(sending, produce, *arguments))
    process.start()
    sending.close()
    try:
        while True:
            yield receiving.recv()
    except EOFError:
        process.join()
    finally:
        process.kill()
        receiving.close()
    if process.exitcode:
        raise ChildProcessError(f"its process ended with status {process.exitcode}")
