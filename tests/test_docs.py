"""The code in the documents runs on the kernels, and all that they name exists."""

import ast
import functools
import inspect
import re
from pathlib import Path

import jax
import pytest

import jax_hopper

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = ("benchmarks", "examples", "jax_hopper", "tests")
OPS = ("attention", "paged_attention", "ring_attention", "matmul", "gated_matmul", "ragged_dot", "dot_general")
OPS += ("ragged_paged_attention", "moe", "linear_cross_entropy")
WITHOUT_A_KERNEL = ("attention tangent", "attention second derivative")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


# The two that are left out have tests of their own, below and in tests/libraries.
@each(page for page in PAGES if blocks(page, "python") and page.name not in ("explain.md", "other-libraries.md"))
def test_code_traces_and_each_of_its_calls_takes_a_kernel(page, unbuilt):
    """It is only traced, so that a CPU need not compute layers of real size."""
    code = "\n".join(blocks(page, "python"))

    def run():
        """Returns every array that is ever named, or JAX would drop the calls that made it."""
        names, arrays = {}, []
        for statement in ast.parse(code).body:
            exec(ast.unparse(statement), names)
            values = [value for name, value in names.items() if name != "__builtins__"]
            arrays += [x for x in jax.tree.leaves(values) if isinstance(x, jax.Array)]
        return arrays

    records = jax_hopper.explain(run)
    assert {x.op for x in records} >= {op for op in OPS if f"jax_hopper.{op}(" in code}
    assert [x for x in records if x.kernel == "xla" and x.op not in WITHOUT_A_KERNEL] == []


def test_explain_prints_what_its_page_shows(offline, capsys):
    page = ROOT / "docs/explain.md"
    exec(compile("\n".join(blocks(page, "python")), "model.py", "exec"), {})
    assert capsys.readouterr().out == blocks(page, "text")[0]


@each(PAGES)
def test_links_lead_to_files_and_headings(page):
    def leads_somewhere(name, anchor):
        target = page.parent / (name or page.name)
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor and target.exists() else []
        return (
            anchor in (re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings)
            if anchor
            else target.exists()
        )

    assert [
        link for link in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()) if not leads_somewhere(*link)
    ] == []


@each(PAGES)
def test_source_files_that_are_named_exist(page):
    files = [f"/{path.relative_to(ROOT)}" for folder in SOURCES for path in (ROOT / folder).rglob("*.py")]
    assert [
        x for x in re.findall(r"`([\w/]+\.py)`", page.read_text()) if not any(y.endswith(f"/{x}") for y in files)
    ] == []


def test_reference_has_every_public_name_with_its_parameters():
    page = ROOT / "docs/api.md"
    assert [name for name in jax_hopper.__all__ if f"jax_hopper.{name}" not in page.read_text()] == []
    for block in blocks(page, "text"):
        name, listed = re.fullmatch(r"jax_hopper\.([\w.]+)\((.*)\)\n", block, re.DOTALL).groups()
        function = functools.reduce(getattr, name.split("."), jax_hopper)
        parameters = [*inspect.signature(function).parameters]
        if name == "ring_attention":
            # It shows the options of `attention` as its own.
            parameters[5:] = ["attention_options"]
        assert re.findall(r"(?:^|,)\s*\**(\w+)", listed) == parameters, name
