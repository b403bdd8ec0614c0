import numpy as np
import pytest

from nbdist.traffic import Label, Prediction, Traffic
from tests.traffic.samples import one_step, run


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, 5 * 10_000 + 5 * 12_000),
        ({"kind": "parameter"}, 5 * 2000),
        ({"kind": ["activation", "optimizer"]}, 0),
        ({"step": 0}, 10_000),
        ({"step": np.int64(9), "src": 0}, 5000),
        ({"step": range(4, 6), "tensor": "embed.*"}, 2000 + 4000),
        ({"step": slice(8, None), "src": "trainer*", "dst": "ps*"}, 2 * 2000),
        ({"step": 9, "src": "rank:1/cpu", "dst": ["ps0", 0]}, 5000),
        ({"src": "ps0/cuda:0"}, 0),
        ({"step": 9, "phase": "forward", "op": "pull"}, 2000),
        ({"step": 50}, 0),
    ],
)
def test_totals_by_hand(filters, expected):
    assert run().total(**filters) == expected


def test_a_name_that_looks_like_a_glob_means_itself():
    assert run(name="w[0]").total(tensor="w[0]", step=0) == 8000


@pytest.mark.parametrize(
    ("filters", "words"),
    [
        ({"kind": "gradients"}, "must be one of parameter, gradient"),
        ({"src": "ps3"}, "the workers are trainer0, trainer1, ps0"),
        ({"dst": 5}, "dst is 5"),
        ({"step": -1}, "count from 0"),
        ({"step": (1, 2)}, "range"),
        ({"tensor": 3}, "a name"),
    ],
)
def test_a_mistaken_filter_is_an_error_rather_than_zero(filters, words):
    with pytest.raises((ValueError, TypeError), match=words):
        run().total(**filters)


def test_records_are_plain_and_in_order():
    records = run().records
    assert [one.step for one in records] == sorted(one.step for one in records)
    assert records[0] == (
        0, "backward", "gradient", "fc1.weight", "all_reduce", "trainer1", "trainer0", "cpu", "cpu",
        4000, 4000, 0.25, 0,
    )  # fmt: skip
    assert type(records[0].bytes) is int


def test_sums_come_largest_first():
    assert list(run().by("tensor").items()) == [("fc1.weight", 80_000), ("embed.weight", 30_000)]
    assert run().select(step=0).by("dst", value="wait") == {"trainer0": 0.5, "trainer1": 0.5}


def test_devices_are_in_rank_order():
    assert one_step(11).devices[-3:] == ["trainer9/cpu", "trainer10/cpu", "ps0/cpu"]


def test_nothing_recorded():
    empty = Traffic()
    assert (empty.total(), empty.records, empty.by("kind"), empty.steps) == (0, [], {}, range(0))
    assert "nothing moved" in repr(empty) and "0 B" in empty._repr_html_()


def test_names_stay_text_in_html():
    assert "&lt;b&gt;x&lt;/b&gt;" in run(name="<b>x</b>")._repr_html_()


def test_a_prediction_for_many_groups_on_gpus():
    prediction = Prediction({f"trainer{i}": f"cuda:{i % 8}" for i in range(1024)})
    groups = [range(start, start + 8) for start in range(0, 1024, 8)]
    label = Label("activation", "forward", (("h", 800),))
    prediction.collective("all_reduce", groups, label, times=3)
    traffic = prediction.build()
    assert traffic.predicted and traffic.modelled and "predicted" in repr(traffic)
    assert traffic.total() == 3 * 128 * 14 * 800
    assert traffic.select(src="trainer15/cuda:7").by("dst") == {"trainer8": 3 * 1400}
