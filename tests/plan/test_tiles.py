"""Which trainer holds which elements, and the picture of that."""

import io
import pickle
import subprocess
import sys
from math import prod

import numpy as np
import pytest

import nbdist
from nbdist.plan import Layout, Mesh, Split, layout_of
from nbdist.plan.tiles import tiles

MESH = Mesh((("dp", 2), ("tp", 2)), ("dp",))


def test_ranks_fill_the_mesh_row_major_and_replicas_share_a_tile():
    by_tp, by_dp = (tiles((5, 3), layout_of((axis, None)), MESH) for axis in ("tp", "dp"))
    assert [(t.label, t.slices) for t in by_tp] == [
        ("trainer0,2", "[0:3, 0:3]"),
        ("trainer1,3", "[3:5, 0:3]"),
    ]
    assert [tile.label for tile in by_dp] == ["trainer0-1", "trainer2-3"]
    assert by_tp[1].boxes == ((0, 0.6, 1, 0.4),)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((), layout_of(())),
        ((3,), layout_of((("dp", "tp"),))),
        ((5, 7), layout_of(("tp", "dp"))),
        ((2, 3, 5), layout_of((None, "dp", "tp"))),
        ((24, 2), Layout((Split(("tp", "dp"), segments=3, unit=2), Split()))),
    ],
)
def test_tiles_cover_the_tensor_once_and_are_drawn_to_scale(shape, layout):
    held = np.zeros(shape, int)
    for tile in tiles(shape, layout, MESH):
        indices = [[i for a, b in dim for i in range(a, b)] for dim in tile.ranges]
        held[np.ix_(*indices)] += 1
        area = sum(width * height for _, _, width, height in tile.boxes)
        assert area == pytest.approx(prod(tile.shape) / prod(shape))
    assert (held == 1).all()


def test_the_picture_names_holders_and_empty_shards():
    [ax] = nbdist.plot_layout((3, 8), ("dp", None), {"dp": 4}, title=r"$\x$").axes
    assert [text.get_text() for text in ax.texts] == [f"trainer{r}\n1 × 8" for r in range(3)]
    assert ax.get_title() == "$\\x$\ntrainer3: empty"
    ax.figure.savefig(io.BytesIO())  # which would raise, were the title read as maths
    [ax] = nbdist.plot_layout((1000, 100), "ps", {"dp": 1}, ps=3).axes
    assert [label.get_text() for label in ax.get_yticklabels()] == ["0", "334", "668", "1000"]
    with pytest.raises(nbdist.PlanError, match="has 2 dims"):
        nbdist.plot_layout((3, 8), ("dp",), {"dp": 4})


def test_a_layout_from_another_process_hashes_alike():
    code = (
        "import pickle, sys; from nbdist.plan import Layout, Split\n"
        "one = Layout((Split(('tp',)),)); sys.stdout.buffer.write(pickle.dumps({one: 1}))"
    )
    theirs = pickle.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert theirs[Layout((Split(("tp",)),))] == 1
