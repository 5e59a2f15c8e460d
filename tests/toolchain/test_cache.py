"""The cache of cubins: what must hit, what must miss, and where it lies."""

import re
import runpy
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jax_hopper
from jax_hopper.toolchain import cache, stack

if reason := stack.why_unavailable():
    pytest.skip(reason, allow_module_level=True)

import triton
import triton.language as tl

from jax_hopper.kernels.attention.sm90 import backward_pipelines
from jax_hopper.toolchain import compiler
from tests.machine import lower_for_cuda
from tests.toolchain.kernels import payload
from tests.toolchain.test_launch import call

X = np.arange(64, dtype=np.float32)

settings = types.ModuleType("settings")
settings.GAIN = tl.constexpr(2.0)


@triton.jit
def amplify(x, y):
    tl.store(y, tl.load(x) * settings.GAIN)


def sent_for(kernel):
    return payload(lambda x: jax_hopper.triton_call(x, kernel=kernel, out_type=x, grid=1), X)


def test_constant_that_is_read_through_a_module_is_followed(compilations, monkeypatch):
    first = sent_for(amplify)
    monkeypatch.setattr(settings, "GAIN", tl.constexpr(3.0))
    assert sent_for(amplify) != first
    monkeypatch.setattr(settings, "GAIN", tl.constexpr(2.0))
    assert sent_for(amplify) == first and len(compilations) == 2


def test_swapped_words_of_metadata_are_followed(offline, monkeypatch):
    def lower():
        jax.clear_caches()
        x = jax.ShapeDtypeStruct((2, 256, 2, 64), "bfloat16")
        lower_for_cuda(jax.grad(lambda x: jax_hopper.attention(x, x, x).sum()), x)

    def miss(source, *_):
        raise LookupError(source.kernel.__name__)

    lower()
    monkeypatch.setattr(compiler, "_compile", miss)
    lower()
    batch, head = backward_pipelines.BATCH, backward_pipelines.HEAD
    monkeypatch.setattr(backward_pipelines, "BATCH", head)
    monkeypatch.setattr(backward_pipelines, "HEAD", batch)
    with pytest.raises(LookupError, match="hopper_attention_backward"):
        lower()


def test_path_line_numbers_comments_and_names_of_helpers_do_not_count(compilations, tmp_path):
    source = "import triton, triton.language as tl\n{0}@triton.jit\ndef {2}(y):\n    tl.store(y, 7.0){1}\n"
    source += "@triton.jit\ndef fill(x, y):\n    {2}(y)\n"
    for name, edits in {"one.py": ("", "", "put"), "another.py": ("UNUSED = 1\n\n", "  # Why.", "store")}.items():
        (tmp_path / name).write_text(source.format(*edits))
        sent_for(runpy.run_path(str(tmp_path / name))["fill"])
    assert len(compilations) == 1


def test_own_kernel_is_parsed_once_for_all_shapes(compilations, monkeypatch):
    parsed, parse = [], compiler._parse
    monkeypatch.setattr(compiler, "_parse", lambda *arguments: parsed.append(arguments) or parse(*arguments))
    for size in (64, 128):
        payload(lambda x: call(x), np.zeros(size, np.float32))
    assert len(parsed) == len(compilations) == 1


def test_cache_is_by_target_and_by_structure(compilations, offline):
    assert payload(lambda x: call(x), X) == payload(lambda x: call(x), X)
    assert len(compilations) == 1
    payload(call, X, X)
    offline("sm_80")
    payload(lambda x: call(x), X)
    assert [re.search(r"for '(\w+)'", binary.report)[1] for binary in compilations] == ["sm_90a", "sm_90a", "sm_80"]


def test_corrupt_or_unwritable_cache_costs_only_one_recompile(compilations, tmp_path, monkeypatch):
    first = payload(lambda x: call(x), X)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert payload(lambda x: call(x), X) == first
    monkeypatch.setenv("JAX_HOPPER_CACHE_DIR", str(entry / "under_a_file"))
    assert payload(lambda x: call(x), X) == first
    jax.clear_caches()
    assert payload(lambda x: call(x), X) == first
    assert len(compilations) == 3


def test_cache_entry_of_another_architecture_is_never_used(compilations, offline, tmp_path):
    payload(lambda x: call(x), X)
    (hopper,) = tmp_path.iterdir()
    offline("sm_100a")
    want = payload(lambda x: call(x), X)
    (blackwell,) = set(tmp_path.iterdir()) - {hopper}
    blackwell.write_bytes(hopper.read_bytes())
    assert payload(lambda x: call(x), X) == want and compilations[0].cubin not in want


def test_contended_cache_never_shows_half_an_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_HOPPER_CACHE_DIR", str(tmp_path))
    values = [bytes([index]) * 2**18 for index in range(8)] * 8
    with ThreadPoolExecutor(8) as pool:
        read = list(pool.map(lambda value: cache.write("key", value) or cache.read("key"), values))
    assert set(read) <= set(values) and [entry.name for entry in tmp_path.iterdir()] == ["key"]


@pytest.mark.parametrize(("variable", "folder"), [(cache.VARIABLE, "k"), ("XDG_CACHE_HOME", "k/jax_hopper")])
def test_tilde_is_the_home_directory(variable, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(cache.VARIABLE, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv(variable, "~/k")
    cache.write("key", b"value")
    assert list(tmp_path.rglob("key")) == [tmp_path / "home" / folder / "key"]
