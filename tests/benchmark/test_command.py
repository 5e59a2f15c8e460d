"""The benchmark command: running, saving, loading and comparing."""

import signal
from pathlib import Path

import pytest

from benchmarks import (
    child,
    compare,
    machine,
    suites,
)
from benchmarks.__main__ import main
from benchmarks.record import Record, RecordError
from tests.benchmark.runs import made_up, slowed


def test_a_record_of_release_0_1_0_loads_and_compares(tmp_path, capsys):
    old = str(Path(__file__).parent / "benchmark_0_1_0.json")
    assert main(["--load", old]) == 0
    assert "| attention: Packed documents against FA3 | FA3 variable-length | 1.044 |" in capsys.readouterr().out
    made_up().save(new := tmp_path / "new.json")
    assert main(["--load", str(new), "--compare", old]) == 1
    text = capsys.readouterr().out
    assert "Regression: matmul: Ragged: 16384 rows, 8 of 4096→14336: from 8.269 to 1.100" in text
    assert "Where only this run has ragged_dot_mgpu, the other baselines count." in text


@pytest.mark.parametrize(
    ("change", "regressed"),
    [
        (("attention", "ViT", 0.95), []),
        (("attention", "ViT", 0.93), ["attention: ViT"]),
        (("matmul", "Float8", 0.98), []),
        (("matmul", "Float8", 0.96), ["matmul: Float8, mean"]),
        (("matmul", "Other: 1024³", 0.7), []),
    ],
)
def test_tolerances(change, regressed):
    assert [x.partition(": from")[0] for x in compare.compare(slowed(*change), made_up()).regressions] == regressed


def test_comparison_keeps_to_what_both_runs_have_and_says_so():
    run, saved = made_up(), made_up()
    for row, saved_row in zip(run.suites["attention"], saved.suites["attention"], strict=True):
        row["tflops"]["FA3"], saved_row["peers"] = 900, ["cuDNN"]
    del run.suites["decode"], saved.suites["matmul"][0]
    run.gpu = "H200"
    comparison = compare.compare(run, saved)
    assert comparison.regressions == []
    for words in ("only this run has FA3", "saved run has decode.", "has matmul: Product: 4096³.", "H200 against H100"):
        assert words in comparison.text()
    with pytest.raises(RecordError, match="in common"):
        compare.compare(Record("H100", {}, {"decode": saved.suites["decode"]}), run)


def test_saved_runs_are_compared_with_no_gpu(tmp_path, capsys):
    made_up().save(old := tmp_path / "old.json")
    slowed("attention", "ViT", 1 / 3).save(new := tmp_path / "new.json")
    assert "36.667," in new.read_text()
    assert main(["--load", str(old), "--compare", str(new)]) == 0
    assert main(["--load", str(new), "--compare", str(old)]) == 1
    assert "Regression: attention: ViT: from 1.100 to 0.367" in capsys.readouterr().out


def test_a_sweep_of_any_seed_is_saved_loaded_and_compared(tmp_path, monkeypatch, capsys):
    def measure(shapes):
        return [row for row in made_up(7).suites["sweep"] if row["workload"] in {x.name for x in shapes}]

    monkeypatch.setitem(suites.SUITES, "sweep", suites.SUITES["sweep"]._replace(measure=measure))
    monkeypatch.setattr(machine, "empty_record", lambda: [Record("H100", {"jax": "1"})])
    monkeypatch.setattr(child, "results", lambda produce, *arguments: produce(*arguments))
    made_up().save(old := tmp_path / "old.json")
    made_up().save(new := tmp_path / "new.json")
    assert main(["sweep", "--seed", "7", "--output", str(new)]) == 0
    assert "| Seed 7 |" in capsys.readouterr().out and suites.load(new) == made_up(7)
    assert main(["--load", str(new), "--compare", str(old)]) == 0
    assert "Only this run has sweep with seed 7. It is left out." in capsys.readouterr().out
    assert main(["sweep", "--seed", "7", "--filter", r"^7\.12:", "--output", str(old), "--compare", str(new)]) == 0
    assert "only 1 of 60 measured" in capsys.readouterr().out


def test_sweeps_of_one_seed_are_compared_shape_by_shape_and_short_shapes_may_vary():
    run = made_up()
    for row, milliseconds in zip(run.suites["sweep"], (0.04, 0.06), strict=False):
        row["milliseconds"], row["tflops"]["cuDNN"] = milliseconds, 125
    [regression] = compare.compare(run, made_up()).regressions
    assert regression.startswith("sweep: 0.1: ")


def test_bad_files_are_named(tmp_path, capsys):
    (tmp_path / "text").write_text("no JSON")
    (tmp_path / "foreign").write_text("[]")
    Record("H100", {}, {"decode": [{}]}).save(tmp_path / "damaged")
    for name in ("absent", "text", "foreign", "damaged"):
        assert main(["--compare", str(tmp_path / name)]) == 2
        assert str(tmp_path / name) in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        ["nothing"],
        ["--filter", "("],
        ["decode", "--filter", "ViT"],
        ["decode", "--seed", "1"],
        ["--load", "x", "--seed", "1"],
    ],
)
def test_bad_choices_are_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


def test_a_machine_that_cannot_run_the_kernels_is_refused_before_any_suite(offline, monkeypatch):
    monkeypatch.setattr(machine.jax, "default_backend", lambda: "gpu")
    assert next(machine.empty_record()).suites == {}
    offline("sm_999")
    with pytest.raises(SystemExit, match=r"The kernels cannot run here: .*sm_999"):
        next(machine.empty_record())


def test_a_run_replaces_only_its_suites_and_outlives_a_failure(tmp_path, monkeypatch, capsys):
    def results(produce, name=None, *_):
        if produce is machine.empty_record:
            yield Record("H100", versions)
        else:
            yield from made_up().suites[name][: {"decode": 0, "matmul": 2, "attention": None}[name]]
            if name != "attention":
                raise ChildProcessError

    monkeypatch.setattr(child, "results", results)
    versions, want = {"jax": "1"}, made_up()
    slowed("attention", "", 0.5).save(path := tmp_path / "run.json")
    assert main(["decode", "matmul", "attention", "--output", str(path)]) == 1
    del want.suites["matmul"][2:]
    assert suites.load(path) == want
    kept = (
        "decode, scaling, training, corners, sweep, mods, derivatives, layers, quantized, float8, "
        "quantized_attention, serving, latent"
    )
    assert f"Kept from an earlier run: {kept}." in capsys.readouterr().out
    versions = {"jax": "2"}
    assert main(["attention", "--output", str(path)]) == 2
    assert "jax 1 against 2" in capsys.readouterr().err and suites.load(path) == want


def test_a_child_that_is_killed_keeps_its_earlier_results():
    results = child.results(map, signal.raise_signal, [signal.SIGCONT, signal.SIGKILL])
    assert next(results) is None
    with pytest.raises(ChildProcessError, match="status -9"):
        next(results)
