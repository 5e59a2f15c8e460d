"""Reads and edits protobuf messages by their field numbers, since jaxlib ships no classes for its own."""

from collections.abc import Callable, Iterator
from typing import Any

_VARINT, _BYTES = 0, 2


def fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Of a message that holds only integers, strings and other messages."""
    at = 0
    while at < len(message):
        key, at = _read_varint(message, at)
        if key & 7 not in (_VARINT, _BYTES):
            raise NotImplementedError(
                f"Field {key >> 3} of a message of jaxlib's is new to this version of jax_hopper."
            )
        number, at = _read_varint(message, at)
        if key & 7 == _VARINT:
            yield key >> 3, number
        else:
            yield key >> 3, message[at : at + number]
            at += number


def field(number: int, value: bytes | int) -> bytes:
    """Appended to a message, it replaces a number or a string, and is merged into a nested message."""
    if isinstance(value, int):
        return _varint(number << 3 | _VARINT) + _varint(value)
    return _varint(number << 3 | _BYTES) + _varint(len(value)) + value


def edit(message: bytes, number: int, change: Callable[[bytes], bytes | None]) -> bytes:
    """Changes each field of that number. None drops it."""
    edited = ((own, change(value) if own == number else value) for own, value in fields(message))
    return b"".join(field(own, value) for own, value in edited if value is not None)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _read_varint(message: bytes, at: int) -> tuple[int, int]:
    if message[at] < 128:
        return message[at], at + 1
    rest, end = _read_varint(message, at + 1)
    return message[at] & 127 | rest << 7, end
