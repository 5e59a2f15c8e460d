"""Gathers the doctor's findings. What touches JAX or the driver runs in a child process, which may crash or hang."""

import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax_hopper
from jax_hopper.toolchain import cache

type Report = dict[str, Any]

MARK = "jax_hopper finding: "
_CHILD = [sys.executable, "-m", "jax_hopper.doctor.trial"]
_PATIENCE_SECONDS = 300
_PACKAGES = ("jax", "jaxlib", "jax-cuda13-plugin", "jax-cuda12-plugin", "jax-triton", "triton")
_LABELS = {
    "machine": "Machine",
    "versions": "Versions",
    "driver": "Driver",
    "gpus": "GPUs",
    "devices": "JAX sees",
    "target": "Target",
    "assembler": "Assembler",
    "jaxlib_assembler": "jaxlib would use",
    "cache": "Cache",
    "launches": "Launches",
}


def examine() -> Report:
    found: Report = {**dict.fromkeys(_LABELS), "notes": [], "faults": []}
    found["machine"] = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    found["versions"] = {"jax_hopper": jax_hopper.__version__, **{name: _version(name) for name in _PACKAGES}}
    found["jaxlib_assembler"] = _jaxlib_assembler()
    found["cache"] = {"directory": str(cache.directory()), "writable": cache.is_writable()}
    if not found["cache"]["writable"]:
        found["notes"].append(f"The cache cannot be written, so every process compiles anew. Set {cache.VARIABLE}.")
    _run_trial(found)
    return {"ok": bool(found["launches"]) and not found["faults"], **found}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _jaxlib_assembler() -> Report | None:
    """The first `ptxas` in the places where jaxlib looks. Stock jax-triton depends on it, and we do not."""
    roots = [
        os.environ.get("CUDA_HOME"),
        *(Path(x, "nvidia", wheel) for x in sys.path for wheel in ("cu13", "cuda_nvcc")),
    ]
    folders = ["bin", os.environ.get("PATH", ""), *(Path(root, "bin") for root in (*roots, "/usr/local/cuda") if root)]
    if (path := shutil.which("ptxas", path=os.pathsep.join(map(str, folders)))) is None:
        return None
    try:
        banner = subprocess.run([path, "--version"], capture_output=True, timeout=10, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        banner = b""
    release = re.search(rb"release (\d+\.\d+)", banner)
    return {"path": path, "release": release and release[1].decode()}


def _run_trial(found: Report) -> None:
    # The child imports this very copy of the package, and leaves the GPU's memory to whatever else is running.
    path = [str(Path(jax_hopper.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with tempfile.TemporaryFile() as output:
        try:
            done = subprocess.run(_CHILD, stdout=output, stderr=output, env=environment, timeout=_PATIENCE_SECONDS)
            ending = f"ended with status {done.returncode}"
        except (OSError, subprocess.TimeoutExpired) as error:
            ending = f"did not finish ({error})"
        output.seek(0)
        lines = output.read().decode(errors="replace").splitlines()
    step = "starting"
    for key, value in (json.loads(line.partition(MARK)[2]) for line in lines if MARK in line):
        if key == "step":
            step = value
        elif key in ("notes", "faults"):
            found[key].append(value)
        else:
            found[key] = value
    if step is not None:
        last_words = next((line for line in reversed(lines) if line.strip() and MARK not in line), "none")
        remedy = "Check that nvidia-smi works and the GPU is idle, then reinstall JAX and Triton in a new environment."
        cause = f"The trial {ending} while {step}. Its last words: {last_words}"
        found["faults"].append({"cause": cause, "remedy": remedy})


def as_text(found: Report) -> str:
    lines = [f"{label:17}{_phrase(found[key])}" for key, label in _LABELS.items()]
    lines += [f"\nNote: {note}" for note in found["notes"]]
    lines += [f"\nFault: {fault['cause']}\nRemedy: {fault['remedy']}" for fault in found["faults"]]
    return "\n".join([*lines, "", "Kernels run on this machine." if found["ok"] else "Kernels do not run here."])


def _phrase(value: Any) -> str:
    if isinstance(value, list):
        return f"\n{'':17}".join(map(_phrase, value)) or "none"
    if isinstance(value, dict):
        return ", ".join(f"{key.replace('_', ' ')} {_phrase(x)}" for key, x in value.items())
    return "none" if value is None else str(value)
