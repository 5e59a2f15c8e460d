"""The benchmarks' tables and targets."""

import pytest

from benchmarks import (
    matmul_workloads,
    publish,
    report,
    suites,
)
from benchmarks.decode_workloads import FA3_DEFAULT
from benchmarks.record import OURS
from tests.benchmark.runs import made_up, rates_of, slowed, target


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


def test_ragged_products_are_held_to_the_fastest_baseline_in_each_pass():
    run = made_up()
    for rates, rate in zip(rates_of(run, "matmul", "Ragged"), (88, 55, 88, 55), strict=True):
        rates.update({matmul_workloads.PALLAS: rate} | dict.fromkeys(rates.keys() & {matmul_workloads.XLA}, 10))
    assert target(run, "matmul: Ragged with gradients, mean") == ["1.250", "1.200", "yes"]
    assert target(run, "matmul: Ragged, forward only, mean") == ["2.000", "1.200", "yes"]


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
    assert "| jax_hopper | 40,960 | 200.0 | 30.0 | 1.100 | 1.200 | **no** |" in text


def test_few_queries_are_held_to_the_default_of_fa3_and_to_its_best():
    run = made_up()
    for rates, rate in zip(rates_of(run, "corners", "B="), (27.5, 27.5, 27.5, 440), strict=True):
        rates[FA3_DEFAULT] = rate
    assert target(run, "corners: Few queries against FA3's default, mean") == ["2.000", "2.000", "yes"]
    assert target(run, "corners: Few queries against FA3's best, mean") == ["0.759", "1.100", "**no**"]
    assert "| B=1 S=32768 T=17 | 100.0 |  |  | 400.0 | 110.0 |  | 1.100 |" in suites.tables(run)["corners: sizes"]


def test_only_shapes_over_50_microseconds_count_in_the_worst_case_of_a_sweep():
    run = made_up()
    short, long, *_ = run.suites["sweep"]
    short["milliseconds"], short["tflops"]["XLA"], long["tflops"]["cuDNN"] = 0.049, 220, 125
    assert target(run, "sweep: shapes over 50 µs, worst case") == ["0.880", "0.950", "**no**"]
    assert target(run, "sweep: every shape, mean") == ["1.081", "1.300", "**no**"]
    tables = suites.tables(run)
    assert "| Every shape | 60 | **0.500** | 1.100 |" in tables["sweep: spread"]
    assert "| Over 50 µs | 59 | **0.880** | 1.100 |" in tables["sweep: spread"]
    assert tables["sweep: worst"].splitlines()[2] == f"| {short['workload']} | 49.0 | 24.5 | 53.9 | **0.500** |"
    run.suites["sweep"] = [short]
    assert target(run, "sweep: shapes over 50 µs, worst case")[-1] == "not measured"
    assert "| Over 50 µs | 0 |  |" in report.text(run)


@pytest.mark.parametrize(("passes", "peak", "met"), [(4.2, 7.9e9, 2), (4.201, 7.9e9, 1), (4.2, 8.1e9, 1)])
def test_derivatives_are_held_to_their_time_and_memory(passes, peak, met):
    run = slowed("derivatives", "jvp: D=128 T=4096 causal", 1 / 1.1 / passes)
    run.suites["derivatives"][-1]["peak_bytes"] = peak
    table = suites.tables(run)["derivatives: costs"]
    assert table.count("It is met.") == met and ("| 4.21 |" in table) == (passes > 4.2)


@pytest.mark.parametrize(("speedup", "met"), [(7.0, "yes"), (6.99, "**no**")])
def test_a_tenth_of_the_blocks_is_held_to_the_ideal_speedup(speedup, met):
    assert target(slowed("mods", "Chosen", speedup / 1.1), "mods: Chosen blocks, worst case")[-1] == met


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
    whole = made_up().suites
    run.suites = whole | run.suites
    run.suites["training"] += whole["training"][len(run.suites["training"]) :]
    for row in (row for rows in run.suites.values() for row in rows):
        for rates in (row[key] for key in ("tflops", "microseconds", "seconds") if key in row):
            rates |= {name: x * factor for name, x in rates.items() if name.partition(",")[0] in ("ours", OURS)}
    met = [ratio.is_met for ratio in suites.ratios(run).values() if ratio.target]
    tables = " ".join(" ".join(suites.tables(run).values()).split())
    assert tables.count("| yes |") + tables.count("It is met.") == met.count(True)
    assert tables.count("| **no** |") + tables.count("**missed**") == met.count(False)
    assert report.verdict(run).count("\n- ") == met.count(False)
    assert report.text(run).endswith(report.verdict(run))
