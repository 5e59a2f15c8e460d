"""The figures published from the benchmark record."""

import shutil
from xml.etree import ElementTree

import pytest

from benchmarks import (
    publish,
    report,
    suites,
    sweep,
)
from benchmarks.record import RecordError
from tests.benchmark.runs import made_up, slowed


@pytest.fixture
def tmp_path(tmp_path):
    shutil.copytree(publish.ROOT / "docs", tmp_path / "docs")
    (tmp_path / "benchmarks").mkdir()
    return tmp_path


def test_publishing_redraws_every_table_and_shows_a_loss(tmp_path):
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


@pytest.mark.parametrize("suite", ["attention", "corners", "sweep", "derivatives"])
def test_a_suite_may_be_wholly_absent_but_not_partly(suite, tmp_path):
    def published(run):
        run.save(tmp_path / publish.RECORD)
        page, _ = publish.files(tmp_path).values()
        (tmp_path / publish.PAGE).write_text(page)
        return page

    run = made_up(seed=7)
    whole, rows = published(run), run.suites.pop(suite)
    page = published(run)
    assert page.count(f"The `{suite}` suite is not measured in this record.") == page.count(f"<!-- {suite}: ") > 0
    assert "unmeasured." in report.verdict(run) and report.verdict(run) in page
    assert published(made_up(seed=7)) == whole and "not measured in this record" not in whole
    run.suites[suite] = rows[:-1]
    with pytest.raises(RecordError, match=f"lacks workloads of {suite}"):
        published(run)


def test_the_record_has_the_default_seed_so_that_a_plain_run_can_be_compared_with_it():
    assert suites.seed_of(suites.load(publish.ROOT / publish.RECORD).suites["sweep"]) == sweep.DEFAULT_SEED


def test_docs_and_chart_are_those_of_the_record():
    for path, text in publish.files(publish.ROOT).items():
        assert path.read_text("utf-8") == text, "Run `make figures`."
