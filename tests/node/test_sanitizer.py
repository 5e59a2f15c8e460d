"""compute-sanitizer finds nothing in any kernel, and would if there were something."""

import re
from pathlib import Path

import pytest

import jax_hopper
from tests import machine
from tests.node import launches, sanitizer

pytestmark = pytest.mark.thorough
FLAGS = {"racecheck": ["--every-lane"], "synccheck": ["--wait-for-copies"]}


def unwatched(kernels):
    return {name for name in kernels if not any(part in name for part in sanitizer.NAME_PARTS)}


@pytest.mark.sanitizer
@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("family", launches.FAMILIES)
@pytest.mark.parametrize("tool", sanitizer.TOOLS)
def test_tool_finds_nothing(tool, family, tmp_path):
    report = sanitizer.run(tool, "tests.node.launches", family, tmp_path, FLAGS.get(tool, ()))
    if not report.is_clean:
        pytest.fail(str(report), pytrace=False)
    launched = re.findall(r"^kernel (\w+)$", report.text, re.MULTILINE)
    assert launched and not unwatched(launched)


@pytest.mark.sanitizer
@pytest.mark.gpu
@pytest.mark.parametrize("name_part", sanitizer.NAME_PARTS)
def test_planted_overrun_is_found(name_part, tmp_path):
    report = sanitizer.run("memcheck", "tests.node.overrun", name_part, tmp_path)
    assert not report.is_clean and "Invalid __global__ write" in report.text, str(report)


@pytest.mark.parametrize(("second_read", "is_clean"), [("0x90", True), ("0x900", False)])
def test_only_races_over_roles_are_excused(second_read, is_clean, tmp_path):
    printed, found = tmp_path / "printed", tmp_path / "found"
    printed.write_text("role hopper_matmul+0x80\nrole hopper_matmul+0x90\nall right\n")
    found.write_text(
        "========= Error: Race reported between Write access at hopper_matmul+0x10\n"
        "=========     and Read access at hopper_matmul+0x80 [8 hazards]\n"
        f"=========     and Read access at hopper_matmul+{second_read} [8 hazards]\n"
        "========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)\n"
    )
    assert sanitizer.Report(0, printed, found).is_clean == is_clean
    assert not sanitizer.Report(0, printed, tmp_path / "never written").is_clean


def test_calls_reach_every_kernel_in_each_of_its_forms(launched, monkeypatch):
    monkeypatch.setattr(machine.target, "resolve", launches.with_few_multiprocessors(machine.target.resolve))
    for build in launches.CALLS.values():
        function, arguments = build().program()
        machine.lower_for_cuda(function, *arguments)

    def forms(kernel, field):
        return {getattr(each["CONFIG"], field) for each in launched if each["name"] == kernel}

    source = "".join(path.read_text() for path in Path(jax_hopper.__file__).parent.glob("kernels/**/*.py"))
    every_kernel = set(re.findall(r"\.jit\ndef ((?:hopper|portable|attention|matmul)_\w+)", source))
    assert {each["name"] for each in launched} == every_kernel and not unwatched(every_kernel)
    assert forms("hopper_attention_forward", "consumers") == {2, 3}
    assert {bool(each["splits"]) for each in launched if each["name"] == "hopper_attention_forward"} == {False, True}
    assert forms("hopper_attention_backward", "block_n") == {64, 128}
    assert forms("hopper_attention_backward", "ctas") == {1, 2}
    assert forms("hopper_attention_backward", "orders_dq") == {False, True}
    assert forms("hopper_attention_backward", "ping_pong") == {False, True}
    assert forms("hopper_matmul", "cluster") == forms("hopper_matmul", "cluster_k") == {1, 2}
    assert forms("hopper_matmul", "stream_k") == {False, True}
