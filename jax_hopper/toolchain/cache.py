"""A disposable store of bytes on disk. An entry that cannot be read or written costs each process one recompile."""

import hashlib
import os
import tempfile
from pathlib import Path

VARIABLE = "JAX_HOPPER_CACHE_DIR"
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_unwritten: dict[Path, bytes] = {}


def directory() -> Path:
    # No shell has expanded a value that comes from a Dockerfile, a service's unit or `os.environ`.
    chosen = os.environ.get(VARIABLE) or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jax_hopper")
    return Path(os.path.expanduser(chosen))


def read(key: str) -> bytes | None:
    if (value := _unwritten.get(directory() / key)) is not None:
        return value
    try:
        entry = (directory() / key).read_bytes()
    except OSError:
        return None
    value = entry[_CHECKSUM_BYTES:]
    return value if entry[:_CHECKSUM_BYTES] == _checksum(key, value) else None


def write(key: str, value: bytes) -> None:
    try:
        directory().mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that another process never sees half an entry.
        with tempfile.TemporaryDirectory(dir=directory()) as scratch:
            draft = Path(scratch, key)
            draft.write_bytes(_checksum(key, value) + value)
            draft.replace(directory() / key)
    except OSError:
        _unwritten[directory() / key] = value


def is_writable() -> bool:
    try:
        directory().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory()).close()
    except OSError:
        return False
    return True


def _checksum(key: str, value: bytes) -> bytes:
    return hashlib.sha256(key.encode() + value).digest()
