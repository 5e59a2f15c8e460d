"""The benchmarks' model, record, targets, comparison and published figures."""

import dataclasses
import functools
import re
import shutil
import signal
import types
from pathlib import Path
from xml.etree import ElementTree

import jax
import numpy as np
import pytest

import jax_hopper
from benchmarks import (
    attention,
    attention_implementations,
    child,
    compare,
    decode_workloads,
    machine,
    matmul,
    matmul_workloads,
    memory,
    overrides,
    publish,
    report,
    scaling,
    suites,
    training,
)
from benchmarks.__main__ import main
from benchmarks.attention_implementations import PLAIN, ours
from benchmarks.attention_workloads import GRID, LAYERS, OPTIONS, Workload
from benchmarks.llama import Llama, Ops, Shape
from benchmarks.record import OURS, Record, RecordError
from jax_hopper.ops import tuning
from tests.machine import lower_for_cuda

TINY = training.Workload("tiny", Shape(2, 32, 4, 2, 8, 64, 50), 32)


def made_up():
    """A whole run, in which we are 1.1 times as fast as each baseline."""
    rates = {"tflops": {OURS: 110, "cuDNN": 100, "FA3": 100}, "refusals": {}}
    passes = [(x, y) for x in GRID for y in ("forward", "backward")] + [
        (x, "forward and backward") for x in GRID + LAYERS
    ]
    times = {OURS: 10, "cuDNN": 11, "Float8": 6, **{f"Pages of {size}": 11 for size in decode_workloads.PAGE_SIZES}}
    seconds = {OURS: 0.2, training.OUR_ATTENTION: 0.2, training.CUDNN: 0.22}
    step = {"tokens": 8192, "seconds": seconds, "peak_bytes": dict.fromkeys(seconds, 4e10), "out_of_memory": ["Flax"]}
    rows = {
        "attention": [
            {"workload": x.name, "pass": y, **rates, "tflops": dict(rates["tflops"]), "peers": ["cuDNN", "FA3"]}
            for x, y in passes
        ]
        + [
            {"workload": x.name, "pass": "forward and backward", "tflops": own, "peers": peers, "refusals": {}}
            for x in OPTIONS
            for peers in [["cuDNN"] * bool(x.dropout_rate)]
            for own in [{OURS: 110, PLAIN: 125, **dict.fromkeys(peers, 100)}]
        ],
        "matmul": [
            {**x.row_key, "tflops": dict.fromkeys([*x.programs, *baseline], 100) | {OURS: 110}, "out_of_memory": []}
            for x in matmul_workloads.WORKLOADS
            for baseline in [[matmul_workloads.PALLAS] * bool(x.candidates)]
        ],
        "decode": [
            {"workload": x.name, "bytes": 2e7, "microseconds": dict(times), "copy_bytes_per_second": 4e12}
            for x in decode_workloads.WORKLOADS
        ],
        "scaling": [
            {"workload": x.name, "pass": y, "tflops": {"ours": 110, "plain": 100}}
            for x in scaling.WORKLOADS
            for y in ("forward", "backward")
        ],
        "training": [{"workload": training.WORKLOADS[0].name, **step}],
    }
    return Record("H100", {"jax": "1"}, rows)


def rates_of(run, suite, start):
    return [row["tflops"] for row in run.suites[suite] if row["workload"].startswith(start)]


def slowed(suite, start, factor):
    run = made_up()
    for rates in rates_of(run, suite, start):
        rates[OURS] *= factor
    return run


def target(run, name):
    [line] = [line for line in report.all_targets(run).splitlines() if line.startswith(f"| {name} |")]
    return line.removesuffix(" |").split(" | ")[2:]


def test_only_the_pairs_that_are_seen_count():
    workload = Workload("", 64, 2, 1, 8, value_size=16, batch=3, causal=True, window=9, mean_document=20)
    ids, distance = workload.segment_ids(), np.subtract.outer(np.arange(64), np.arange(64))
    seen = (ids[:, :, None] == ids[:, None]) & (distance >= 0) & (distance < 9)
    assert workload.forward_flops() == seen.sum() * 2 * 2 * (8 + 16)


def test_llama_has_its_published_size_and_leaves_no_product_to_xla(unbuilt):
    [workload] = training.WORKLOADS
    state, tokens = jax.eval_shape(workload.start)
    assert sum(x.size for x in jax.tree.leaves(state[0])) == 1_235_814_400
    forward = Llama(workload.shape, training.implementations()[OURS]).apply
    text = lower_for_cuda(forward, state[0], jax.ShapeDtypeStruct((1, workload.length), tokens.dtype)).as_text()
    assert "triton_kernel_call" in text and "stablehlo.dot_general" not in text


@pytest.mark.thorough
def test_implementations_agree_and_stock_flax_is_checkpointed_if_it_must_be(monkeypatch):
    ours = Ops(functools.partial(jax_hopper.attention, is_causal=True), jax_hopper.gated_matmul, jax_hopper.dot_general)
    theirs = Ops(functools.partial(jax.nn.dot_product_attention, is_causal=True))
    monkeypatch.setattr(training, "implementations", lambda: {OURS: ours, training.CUDNN: theirs, training.FLAX: Ops()})
    monkeypatch.setattr(memory, "fits", lambda _: False)
    monkeypatch.setattr(memory, "limit", lambda: 2**30)
    row = training._measure(TINY)
    assert list(row["seconds"]) == list(row["peak_bytes"]) == [OURS, training.CUDNN, training.CHECKPOINTED_FLAX]
    assert row["loss"] == pytest.approx(np.log(50), abs=1)


@pytest.mark.parametrize("wrong", [{"loss": 10.1}, {"key": 1.1}, {"key": np.nan}])
def test_training_refuses_an_implementation_that_disagrees(wrong):
    want = {"loss": 10.0, "key": 1.0}
    assert training.check("close", {"loss": 10.001, "key": 1.01}, want) == pytest.approx(0.01)
    with pytest.raises(RuntimeError, match=next(iter(wrong))):
        training.check("far", want | wrong, want)


def test_attention_is_held_to_the_fastest_baseline_that_counts():
    run = made_up()
    rates_of(run, "attention", "D=64 T=1024")[0].update({"FA3": 220, "no baseline": 900})
    assert "| D=64 T=1024 | 110 | 100 | 220 | 900 | 1.100 | **0.500** |" in report.text(run)
    assert suites.tables(run)["attention: forward"].endswith("at least 0.95. It is **missed** at D=64 T=1024.")
    assert target(run, "attention: D=64 forward, mean") == ["0.964", "1.050", "**no**"]
    assert target(run, "attention: forward, worst case") == ["0.500", "0.950", "**no**"]
    assert target(run, "attention: D=64 backward, mean") == ["1.100", "1.360", "**no**"]
    assert target(run, "attention: D=128 backward, mean") == ["1.100", "1.100", "yes"]


def test_packed_documents_are_given_against_the_variable_length_call():
    run = made_up()
    assert target(run, "attention: Packed documents against FA3") == ["", "1.150", "not measured"]
    rates_of(run, "attention", "Packed documents")[0]["FA3 variable-length"] = 125
    assert target(run, "attention: Packed documents against FA3") == ["0.880", "1.150", "**no**"]
    assert target(run, "attention: Packed documents against a dense mask") == ["1.100", "2.000", "**no**"]
    layers = suites.tables(run)["attention: layers"]
    assert "against FA3 | 110 |  |  | 125 |  | **0.880** | 1.150 | **no** |" in layers
    assert "against a dense mask | 110 | 100 | 100 |  | 1.100 | 1.100 | 2.000 | **no** |" in layers


def test_options_are_held_to_the_plain_call_and_dropout_meets_cudnn_too():
    run = made_up()
    assert target(run, "attention: Softcap, D=64, against the plain call") == ["0.880", "0.850", "yes"]
    assert target(run, "attention: Array scale, D=128, against the plain call")[1:] == ["0.980", "**no**"]
    assert (
        "| Dropout, D=64 | 110 | 125 | 100 | 1.100 | 0.880 | 0.750 | yes |" in suites.tables(run)["attention: options"]
    )


@pytest.mark.parametrize("option", OPTIONS[:5], ids=lambda option: option.name)
def test_each_option_is_checked_and_timed_beside_the_plain_call(option, monkeypatch):
    monkeypatch.setattr(attention, "ours", lambda workload, *_: ours(workload, "xla"))
    monkeypatch.setattr(attention_implementations, "ours", attention.ours)
    monkeypatch.setattr(attention.timing, "median_seconds", lambda calls: dict.fromkeys(calls, 1.0))
    [row] = attention.measure([dataclasses.replace(option, length=24, batch=2)])
    assert {OURS, PLAIN} <= row["tflops"].keys() and PLAIN not in row["peers"] and 0 < row["relative_error"] < 1e-2


def test_ragged_products_are_held_to_the_fastest_baseline_in_each_pass():
    run = made_up()
    for rates, rate in zip(rates_of(run, "matmul", "Ragged"), (88, 55, 88, 55), strict=True):
        rates.update({matmul_workloads.PALLAS: rate} | dict.fromkeys(rates.keys() & {matmul_workloads.XLA}, 10))
    assert target(run, "matmul: Ragged with gradients, mean") == ["1.250", "1.200", "yes"]
    assert target(run, "matmul: Ragged, forward only, mean") == ["2.000", "1.200", "yes"]


def test_a_tuned_baseline_counts_only_where_it_is_right_and_its_failure_stops_nothing(monkeypatch, capsys):
    def product(lhs, rhs, _, sizes):
        return jax.lax.ragged_dot(lhs, rhs, sizes, "highest")

    def broken(*_):
        raise ImportError("no such module")

    monkeypatch.setattr(memory, "UNTUNED", {})
    forward = next(x for x in matmul_workloads.WORKLOADS if x.forward_only)
    tiny = dataclasses.replace(
        forward,
        types=[jax.ShapeDtypeStruct(shape, np.float32) for shape in ((8, 4), (2, 4, 4), (8, 4))],
        sizes=np.array([3, 5], np.int32),
        programs={OURS: lambda *arrays: (product(*arrays),)},
        check=functools.partial(forward.check.func, 5),
    )
    bad = {"broken": broken, "wrong": lambda _, __, cotangent, ___: cotangent}
    rows = list(matmul.measure([dataclasses.replace(tiny, candidates=(x,)) for x in (bad, bad | {"right": product})]))
    assert [list(row["tflops"]) for row in rows] == [[OURS], [OURS, matmul_workloads.PALLAS]]
    assert rows[1]["tiles"] == ["right"] and rows[1]["relative_errors"][matmul_workloads.PALLAS] < 1e-5
    assert "wrong: ValueError: wrong results" in capsys.readouterr().err
    text = report.text(Record("H100", {}, {"matmul": rows[:1]}))
    assert "ragged_dot_mgpu refused forward: broken: ImportError: no such module" in text
    assert re.search(r"forward only \| \d+ \|  \|  \|", text)


def test_a_record_of_release_0_1_0_loads_and_compares(tmp_path, capsys):
    old = str(Path(__file__).parent / "benchmark_0_1_0.json")
    assert main(["--load", old]) == 0
    assert "| attention: Packed documents against FA3 | FA3 variable-length | 1.044 |" in capsys.readouterr().out
    made_up().save(new := tmp_path / "new.json")
    assert main(["--load", str(new), "--compare", old]) == 1
    text = capsys.readouterr().out
    assert "Regression: matmul: Ragged: 16384 rows, 8 of 4096→14336: from 8.269 to 1.100" in text
    assert "Where only this run has ragged_dot_mgpu, the other baselines count." in text


def test_other_suites_tables_and_targets():
    run = made_up()
    rates_of(run, "matmul", "Float8")[0][matmul_workloads.FAST_ACCUMULATION] = 900
    assert target(run, "matmul: Float8, mean") == ["1.100", "0.950", "yes"]
    run.suites["decode"][-1]["microseconds"]["FA3"] = 5
    assert target(run, "decode: full caches and T=1, mean") == ["1.100", "1.000", "yes"]
    assert target(run, "decode: Pages of 64, worst case") == ["0.909", "0.952", "**no**"]
    assert target(run, "decode: Pages of 16, worst case") == ["0.909", "0.870", "yes"]
    text = report.text(run)
    assert "T=512 | 10.0 | 11.0 | 5.0 |  | **0.500** | 2000 | 50% |" in text
    assert "T=512 | +10.0% | +10.0% | +10.0% | 1.833 |" in text
    assert "| jax_hopper | 40,960 | 200.0 | 40.0 | 1.100 | 1.000 | yes |" in text


def test_part_of_a_grid_gives_no_mean():
    run = made_up()
    run.suites = {"attention": run.suites["attention"][:4]}
    assert target(run, "attention: D=64 forward, mean") == ["", "1.050", "only 2 of 6 measured"]
    assert target(run, "matmul: Float8, mean") == ["", "0.950", "not measured"]
    assert "Not judged: only 2 of 19 measured." in suites.tables(run)["attention: forward"]
    assert report.verdict(run).startswith("This run meets 0 of the 0 targets that it measured, and leaves")


@pytest.mark.parametrize("factor", [0.1, 1, 10])
def test_each_target_is_judged_once_beside_its_figure(factor):
    run = suites.load(publish.ROOT / publish.RECORD)
    for row in (row for rows in run.suites.values() for row in rows):
        for rates in (row[key] for key in ("tflops", "microseconds", "seconds") if key in row):
            rates["ours" if "ours" in rates else OURS] *= factor
    met = [ratio.is_met for ratio in suites.ratios(run).values() if ratio.target]
    tables = " ".join(" ".join(suites.tables(run).values()).split())
    assert tables.count("| yes |") + tables.count("It is met.") == met.count(True)
    assert tables.count("| **no** |") + tables.count("**missed**") == met.count(False)
    assert report.verdict(run).count("\n- ") == met.count(False)
    assert report.text(run).endswith(report.verdict(run))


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


def test_bad_files_are_named(tmp_path, capsys):
    (tmp_path / "text").write_text("no JSON")
    (tmp_path / "foreign").write_text("[]")
    Record("H100", {}, {"decode": [{}]}).save(tmp_path / "damaged")
    for name in ("absent", "text", "foreign", "damaged"):
        assert main(["--compare", str(tmp_path / name)]) == 2
        assert str(tmp_path / name) in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [["nothing"], ["--filter", "("], ["decode", "--filter", "ViT"]])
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
    assert "Kept from an earlier run: decode, scaling, training." in capsys.readouterr().out
    versions = {"jax": "2"}
    assert main(["attention", "--output", str(path)]) == 2
    assert "jax 1 against 2" in capsys.readouterr().err and suites.load(path) == want


KEY = "matmul.hopper.stages"


def active_config():
    """Reads this thread's overrides."""
    return dict(tuning.active()) or None


def test_a_config_reaches_compile_threads_and_does_not_outlast_its_run():
    with overrides.CompilePool(1) as pool:
        with overrides.applied({KEY: 2}):
            assert active_config() == pool.submit(active_config).result() == {KEY: 2}
        assert active_config() is pool.submit(active_config).result() is None


@pytest.mark.parametrize(
    ("suite", "pattern"),
    [
        ("attention", "D=64 T=1024$"),
        ("matmul", "Product: 4096"),
        ("decode", "B=1 S=2048"),
        ("scaling", "vmap: attention"),
        ("training", ""),
    ],
)
def test_every_suite_traces_our_calls_under_the_config(suite, pattern, monkeypatch):
    seen = []

    def call(*_, **__):
        seen.append(active_config())
        raise RuntimeError("traced")

    def jit(function, **options):
        """Nothing is compiled, since the workloads are of real size."""
        lowered = types.SimpleNamespace(compile=lambda *_: None)

        def lower(*arguments):
            lowered.out_info = jax.eval_shape(function, *arguments)
            return lowered

        return types.SimpleNamespace(lower=lower)

    [workload] = suites.SUITES[suite].matching(pattern)
    if suite == "matmul":
        workload = dataclasses.replace(workload, programs={OURS: call})
    elif suite == "scaling":
        workload = dataclasses.replace(workload, ours=dataclasses.replace(workload.ours, function=call))
    elif suite == "training":
        workload = TINY
    monkeypatch.setitem(suites.SUITES, suite, suites.SUITES[suite]._replace(workloads=[workload]))
    monkeypatch.setattr(jax_hopper, "attention", call)
    monkeypatch.setattr(f"benchmarks.{suite}.jax", types.SimpleNamespace(**vars(jax) | {"jit": jit}))
    monkeypatch.setattr("benchmarks.attention.baselines", lambda _: ())
    monkeypatch.setattr(training, "implementations", lambda: {OURS: Ops(call)})
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Restored afterwards, since training sets it.
    with pytest.raises(RuntimeError, match="traced"):
        list(suites.measure(suite, "", {KEY: 2}))
    assert seen and all(config == {KEY: 2} for config in seen)


def test_an_experiment_is_labelled_and_compared_but_never_saved(tmp_path, monkeypatch, capsys):
    def results(produce, *arguments):
        if produce is machine.empty_record:
            return [Record("H100", {"jax": "1"})]
        assert arguments == ("attention", "", {"matmul.hopper.stages": 2, "matmul.hopper.tile": (64, "n=8")})
        return slowed("attention", "ViT", 0.5).suites["attention"]

    monkeypatch.setattr(child, "results", results)
    monkeypatch.chdir(tmp_path)
    made_up().save(path := tmp_path / "benchmark.json")
    before = path.read_bytes()
    assert (
        main(
            [
                "attention",
                "--config",
                "matmul.hopper.stages=2",
                "--config",
                "matmul.hopper.tile=64, 'n=8'",
                "--compare",
                path.name,
            ]
        )
        == 1
    )
    text = capsys.readouterr().out
    assert text.startswith("This is an experiment with matmul.hopper.stages=2, matmul.hopper.tile=(64, 'n=8'), not")
    assert "Regression: attention: ViT" in text and "Kept from" not in text
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["key"], "is not KEY=VALUE"),
        (["=2"], "is not KEY=VALUE"),
        (["key="], "not a Python literal"),
        (["key=word"], "not a Python literal"),
        (["unknown=2"], "must begin with one of"),
        (["key=2", "--output", "benchmark.json"], "not allowed with"),
        (["key=2", "--load", "benchmark.json"], "not allowed with"),
    ],
)
def test_bad_configs_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--config", *arguments])
    assert message in capsys.readouterr().err


def test_a_child_that_is_killed_keeps_its_earlier_results():
    results = child.results(map, signal.raise_signal, [signal.SIGCONT, signal.SIGKILL])
    assert next(results) is None
    with pytest.raises(ChildProcessError, match="status -9"):
        next(results)


def test_publishing_redraws_every_table_and_shows_a_loss(tmp_path):
    shutil.copytree(publish.ROOT / "docs", tmp_path / "docs")
    (tmp_path / "benchmarks").mkdir()
    run = slowed("attention", "D=64 T=4096 causal", 0.8)
    run.save(tmp_path / publish.RECORD)
    page, svg = publish.files(tmp_path).values()
    drawn = "\n".join([report.verdict(run), *suites.tables(run).values()]).splitlines()
    assert set(page.splitlines()) >= set(drawn)
    (tmp_path / publish.PAGE).write_text(page)
    assert list(publish.files(tmp_path).values()) == [page, svg]
    colours = {x.text: x.get("fill") for x in ElementTree.fromstring(svg)}
    assert colours["0.88"] != colours["1.10"]
    run.suites["scaling"] = run.suites["scaling"][2:]
    run.save(tmp_path / publish.RECORD)
    with pytest.raises(RecordError, match="lacks workloads of scaling"):
        publish.files(tmp_path)


def test_docs_and_chart_are_those_of_the_record():
    for path, text in publish.files(publish.ROOT).items():
        assert path.read_text("utf-8") == text, "Run `make figures`."
