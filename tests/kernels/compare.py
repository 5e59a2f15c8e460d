"""Shows, with no GPU, whether the working tree lowers each variant to the same program and machine code as a commit.

Run it as `make compare`. It exits with 1 if anything differs but the names of kernels.
"""

import argparse
import difflib
import hashlib
import os
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

from jax_hopper.toolchain import protobuf
from tests.kernels import variants

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "compare"
# Fields of jaxlib's triton.proto.
_CALL, _KERNEL, _NAME, _PTX, _MODULE_IMAGE, _CUBIN = 1, 1, 1, 4, 11, 1
_PAYLOAD = re.compile(r'opaque = "(.*?)"')


class Launch(NamedTuple):
    name: str
    cubin: bytes
    settings: str  # The grid, warps, shared memory, scalars and descriptors.


def payloads(program):
    """Of each kernel launch in the text of a lowered program."""
    for escaped in _PAYLOAD.findall(program):
        raw = re.sub(rb"\\(\\|..)", lambda m: m[1] if m[1] == b"\\" else bytes.fromhex(m[1].decode()), escaped.encode())
        yield zlib.decompress(raw)


def _inner_fields(fields, number):
    """Of a nested message, which protobuf lets stand in several parts."""
    return list(protobuf.fields(b"".join(value for own, value in fields if own == number)))


def _launch(payload):
    call = _inner_fields(protobuf.fields(payload), _CALL)
    kernel = dict(_inner_fields(call, _KERNEL))
    name, _, image = (kernel.pop(number) for number in (_NAME, _PTX, _MODULE_IMAGE))
    settings = kernel, [field for field in call if field[0] != _KERNEL]
    return Launch(name.decode(), dict(protobuf.fields(image))[_CUBIN], repr(settings))


def _machine_code(launch):
    from tests.machine import disassemble

    return disassemble(launch).replace(launch.name, "kernel")


def _without_cubins(program):
    """The program, with a kernel's number and a digest of its settings in each launch; and those kernels."""
    launches = list(map(_launch, payloads(program)))
    kernels = {x.cubin: x for x in launches}
    labels = (
        f"kernel {[*kernels].index(x.cubin)}, {hashlib.sha256(x.settings.encode()).hexdigest()[:8]}" for x in launches
    )
    return _PAYLOAD.sub(lambda _: next(labels), program), list(kernels.values())


def differences(old, new):
    """For each part in which two lowered programs differ, its name and its two texts."""
    programs, kernels = zip(*map(_without_cubins, (old, new)), strict=True)
    parts = {"the program": programs}
    for index, (before, after) in enumerate(zip(*kernels, strict=False)):
        if before.cubin != after.cubin:
            parts[f"kernel {index}, {after.name}"] = _machine_code(before), _machine_code(after)
    return {name: texts for name, texts in parts.items() if texts[0] != texts[1]}


def _start(package_root, folder, names):
    """In a process of its own, which finds that root's package first and these variants after it."""
    folder.mkdir(parents=True, exist_ok=True)
    code = f"import {variants.__name__} as variants; variants.save({str(folder)!r}, {names!r})"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    return subprocess.Popen([sys.executable, "-c", code], cwd=package_root, env=environment)


def _export(commit):
    """A folder with the commit's package. What is lowered there is kept for as long as it holds."""
    package = subprocess.check_output(["git", "archive", commit, "jax_hopper"], cwd=ROOT)
    tools = subprocess.check_output([sys.executable, "-m", "pip", "freeze", "--exclude-editable"])
    folder = BUILD / hashlib.sha256(package + tools + Path(variants.__file__).read_bytes()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x"], input=package, cwd=folder, check=True)
    return folder


def main():
    parser = argparse.ArgumentParser(prog="make compare ARGS=", description=__doc__)
    parser.add_argument("commit", nargs="?", default="HEAD")
    parser.add_argument("--filter", default="", help="only the variants whose names match this pattern")
    arguments = parser.parse_args()
    if not (names := [name for name in variants.VARIANTS if re.search(arguments.filter, name)]):
        parser.error(f"no variant matches {arguments.filter!r}")
    old, new = _export(arguments.commit), BUILD / "working_tree"
    shutil.rmtree(new, ignore_errors=True)
    # From opposite ends, so that each finds in the cache any kernel that the other has compiled.
    if any([worker.wait() for worker in (_start(old, old, names[::-1]), _start(ROOT, new, names))]):  # noqa: C419
        sys.exit("A variant could not be lowered.")
    for name in names:
        found = differences(*((folder / f"{name}.mlir").read_text() for folder in (old, new)))
        print(f"{name}: {'differs in ' + '; '.join(found) if found else 'same'}")
        for part, (before, after) in found.items():
            with (new / f"{name}.diff").open("a") as file:
                file.writelines(difflib.unified_diff(before.splitlines(True), after.splitlines(True), part, part))
    if changed := list(new.glob("*.diff")):
        sys.exit(f"{len(changed)} of {len(names)} variants differ. See {new.relative_to(ROOT)}/*.diff.")
    print(f"All {len(names)} variants are the same as at {arguments.commit}.")


if __name__ == "__main__":
    main()
