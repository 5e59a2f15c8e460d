"""The figures published from the benchmark record."""

import shutil
from xml.etree import ElementTree

import pytest

from benchmarks import (
    publish,
    report,
    suites,
)
from benchmarks.record import RecordError
from tests.benchmark.runs import slowed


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
