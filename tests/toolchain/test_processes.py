"""What only a fresh process can show."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax_hopper

PACKAGE = Path(jax_hopper.__file__).parent

LOWER = """
import hashlib, jax, jax_hopper
x = jax.ShapeDtypeStruct((1, 8, 1, 32), "bfloat16")
attend = jax.jit(lambda *arrays: jax_hopper.attention(*arrays, implementation=IMPLEMENTATION))
text = attend.trace(x, x, x).lower(lowering_platforms=("cuda",)).as_text()
"""


def run(program, root=PACKAGE.parent, **variables):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_HOPPER_TARGET": "sm_90a", **variables}
    done = subprocess.run([sys.executable, "-c", program], cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr


def test_without_triton_it_runs_through_xla_and_says_why_on_a_gpu():
    program = "import sys; sys.modules['triton'] = sys.modules['jax_triton'] = IMPLEMENTATION = None" + LOWER
    program += "x = jax.numpy.ones(x.shape); print('triton' in text, jax_hopper.attention(x, x, 2 * x).mean())"
    output, errors = run(program)
    assert output == "False 2.0"
    assert "Triton is not installed, and 3.9 is needed" in errors


def test_import_loads_no_triton_and_starts_no_backend():
    program = "import sys; from jax_hopper import *; from jax._src import xla_bridge as bridge\n"
    assert run(program + "print('triton' in sys.modules, bridge.backends_are_initialized())")[0] == "False False"


def test_install_path_does_not_show_in_the_program_and_the_environment_is_kept(offline, tmp_path):
    program = "import os, jax; jax.devices(); before = dict(os.environ); IMPLEMENTATION = 'portable'" + LOWER
    program += "print(jax_hopper.__file__, 'kept' if os.environ == before else os.environ, 'triton' in text, end=' ')\n"
    program += "print(hashlib.sha256(text.encode()).hexdigest())"
    printed = []
    for place in (tmp_path / "one", tmp_path / "another"):
        shutil.copytree(PACKAGE, place / "jax_hopper")
        path, *rest = run(program, place, JAX_HOPPER_CACHE_DIR=str(place / "cache"), TRITON_CACHE_DIR="kept")[0].split()
        assert Path(path).is_relative_to(place)
        printed.append(rest)
    assert printed[0] == printed[1] and printed[0][:2] == ["kept", "True"]
