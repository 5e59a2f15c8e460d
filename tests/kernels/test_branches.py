"""Triton checks only the branches that it builds, so a mistake in any other would first show on a user's GPU."""

import ast
import contextlib
import dataclasses
from pathlib import Path

import jax
import pytest

import jax_hopper
from tests.kernels.variants import VARIANTS
from tests.machine import lower_for_cuda

KERNELS = Path(jax_hopper.__file__).parent / "kernels"


class _ParsedError(Exception):
    """Ends a build before its slow stages."""


@pytest.fixture
def parse(offline, monkeypatch, request):
    """Takes a variant's kernels through Triton's front end, and gathers the file, line and text of what it builds."""
    from triton.compiler.code_generator import CodeGenerator

    from jax_hopper.toolchain import compiler, custom_call

    built, visit, run = set(), CodeGenerator.visit, custom_call.Call.run
    request.getfixturevalue("unbuilt")
    stand_in = custom_call.Call.run

    def noting(self, node):
        if isinstance(node, ast.Name | ast.Attribute) and hasattr(node, "lineno"):
            built.add((self.file_name, self.begin_line + node.lineno, ast.dump(node)))
        return visit(self, node)

    def parse_only(source, target):
        compiler._checked_parse(source, target)
        raise _ParsedError

    def parsing(call, extras):
        with contextlib.suppress(_ParsedError):
            lower_for_cuda(lambda arrays: run(dataclasses.replace(call, arrays=arrays), extras), _types(call.arrays))
        return stand_in(call, extras)

    monkeypatch.setattr(CodeGenerator, "visit", noting)
    monkeypatch.setattr(compiler, "build", parse_only)
    monkeypatch.setattr(custom_call.Call, "run", parsing)

    def of(variant):
        offline(variant.architecture)
        variant.lower()
        return built

    return of


def _types(arrays):
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]


def _reads(node):
    """Each name and attribute that device code reads. Branches for the interpreter are left to its own tests."""
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
        yield node
    elif isinstance(node, ast.If) and "IS_AVAILABLE" in ast.unparse(node.test):
        for child in node.body:
            yield from _reads(child)
    else:
        for child in ast.iter_child_nodes(node):
            if child is not getattr(node, "annotation", None):
                yield from _reads(child)


def _device_code():
    for path in sorted(KERNELS.rglob("*.py")):
        for function in ast.walk(ast.parse(path.read_text())):
            if any(ast.unparse(x).endswith(".jit") for x in getattr(function, "decorator_list", ())):
                yield from ((path, node) for statement in function.body for node in _reads(statement))


def test_every_compile_time_branch_of_every_kernel_is_built(parse):
    built = set().union(*map(parse, VARIANTS.values()))
    missed = [
        f"{path.relative_to(KERNELS)}:{node.lineno}: {ast.unparse(node)}"
        for path, node in _device_code()
        if (str(path), node.lineno, ast.dump(node)) not in built
    ]
    assert built and not missed, "Add to variants.py a call that builds these:\n" + "\n".join(missed)
