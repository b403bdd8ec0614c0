import csv
import gzip
import json
import tracemalloc
from pathlib import Path

import pytest

from nbdist.traffic import Traffic
from tests.traffic.samples import one_step, run

VERSION_1 = Path(__file__).parent / "traffic-v1.json"


@pytest.mark.parametrize("name", ["t.json", "t.json.gz"])
@pytest.mark.parametrize("traffic", [run(name="naïve\n"), one_step(3), Traffic()])
def test_saving_and_loading_lose_nothing(tmp_path, traffic, name):
    traffic.save(tmp_path / name)
    loaded = Traffic.load(tmp_path / name)
    for part in ("records", "workers", "marks", "memory", "predicted", "estimated"):
        assert getattr(loaded, part) == getattr(traffic, part)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_version_1_still_loads():
    traffic = Traffic.load(VERSION_1)
    assert traffic.by("step") == {0: 10_000, 1: 12_000}
    assert traffic.marks[0].text == "embed.weight → ps0/cpu"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text[:200], "cut short"),
        (lambda text: "[1]", "not written by Traffic.save"),
        (lambda text: text.replace('"version":1', '"version":2'), "Upgrade nbdist"),
        (lambda text: text.replace('"kind":[', '"kind":[0,'), "damaged"),
        (lambda text: text.replace('"words":[', '"words":[],"x":['), "damaged"),
    ],
)
def test_a_bad_file_gets_a_clear_error(tmp_path, spoil, words):
    (tmp_path / "t.json").write_text(spoil(VERSION_1.read_text()))
    with pytest.raises(ValueError, match=words):
        Traffic.load(tmp_path / "t.json")


@pytest.mark.parametrize("name", ["t.json", "t.json.gz"])
def test_a_file_past_the_limit_is_refused(tmp_path, name):
    run().save(tmp_path / "plain.json")
    size = (tmp_path / "plain.json").stat().st_size
    run().save(tmp_path / name)
    assert Traffic.load(tmp_path / name, max_bytes=size).total() == run().total()
    with pytest.raises(ValueError, match="larger max_bytes"):
        Traffic.load(tmp_path / name, max_bytes=size - 1)


def test_a_small_file_that_unpacks_to_a_gigabyte_is_not_read_to_its_end(tmp_path):
    (tmp_path / "t.gz").write_bytes(gzip.compress(bytes(1 << 20)) * 1024)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="more than 4,194,304 bytes"):
            Traffic.load(tmp_path / "t.gz", max_bytes=4 << 20)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("name", "cell"), [('a,"b"\n', 'a,"b"\n'), ("=1+1", "'=1+1")])
def test_csv_keeps_names_as_text(tmp_path, name, cell):
    run(name=name).to_csv(tmp_path / "t.csv")
    with open(tmp_path / "t.csv", newline="") as file:
        lines = list(csv.DictReader(file))
    assert sum(int(line["bytes"]) for line in lines if line["tensor"] == cell) == 80_000
    assert {line["source"] for line in lines} == {"measured"}


def test_a_trace_holds_every_byte_and_the_edit(tmp_path):
    run().to_chrome_trace(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    begins, ends = ({e["id"]: e for e in events if e["ph"] == phase} for phase in "be")
    assert sum(event["args"]["bytes"] for event in begins.values()) == 110_000
    assert {round(ends[i]["ts"] - begins[i]["ts"]) for i in begins} == {250_000}
    assert [(e["name"], e["ts"]) for e in events if e["ph"] == "i"] == [
        ("embed.weight → ps0/cpu", 5e6)
    ]
    assert [e["args"]["name"] for e in events if e["ph"] == "M"] == ["trainer0", "trainer1", "ps0"]
