from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.text import Text

from nbdist.traffic import COLOURS, Label, Prediction, Traffic
from tests.traffic.samples import one_step, run

PLOTS = ["plot", "matrix", "timeline", "heaviest", "compare", "plot_memory"]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def words(figure):
    return "\n".join(text.get_text() for text in figure.findobj(Text))


def bars(ax, kind):
    own = [bar for bar in ax.patches if to_hex(bar.get_facecolor()) == COLOURS[kind].lower()]
    return [bar.get_width() for bar in own]


def test_bars_show_what_each_device_sent_and_received():
    [ax] = run().plot().axes
    assert bars(ax, "parameter") == [0, 0, 10_000, -5000, -5000, 0]
    assert bars(ax, "gradient") == [50_000, 50_000, 0, -45_000, -45_000, -10_000]


def test_the_matrix_has_senders_in_rows():
    grid = run().select("gradient", step=9).matrix().axes[0].images[0].get_array()
    assert grid.filled(0).tolist() == [[0, 4000, 1000], [4000, 0, 1000], [0, 0, 0]]


def test_the_timeline_marks_the_edit():
    [ax] = run().timeline().axes
    assert ax.patches[-1].get_data().values.tolist() == [10_000] * 5 + [12_000] * 5
    assert ax.lines[0].get_xdata()[0] == 4.5 and "embed.weight → ps0/cpu" in words(ax)


def test_sides_are_compared_per_step_to_one_scale():
    traffic = run()
    for figure in (traffic.compare(), traffic.compare(range(2), range(6, 10))):
        before, after = figure.axes
        assert (bars(before, "gradient")[0], bars(after, "parameter")[2]) == (5000, 2000)
        assert before.get_xlim() == after.get_xlim()
    text = words(traffic.compare(one_step(2), labels=["now", "fix"]))
    assert "fix: 11.7 KiB a step" in text and "predicted" in text and "measured" in text
    with pytest.raises(ValueError, match="2 sides"):
        traffic.compare(labels=["one"])


@pytest.mark.parametrize("name", PLOTS)
def test_plots_draw_into_given_axes_and_say_when_there_is_nothing(name):
    for traffic in (run(), Traffic()):
        figure = Figure()
        assert getattr(traffic, name)(ax=figure.subplots()) is figure
    assert "has been recorded" in words(figure) and not pyplot.get_fignums()


@pytest.mark.parametrize("name", PLOTS)
def test_at_64_devices_labels_are_apart_and_inside(name):
    figure = getattr(run(64, steps=4, name=r"$\broken{$"), name)()
    FigureCanvasAgg(figure).draw()
    ax = figure.axes[0]
    for axis in (ax.xaxis, ax.yaxis):
        boxes = [label.get_window_extent() for label in axis.get_ticklabels() if label.get_text()]
        assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    extent = figure.get_tightbbox().get_points()
    assert (extent[0] >= 0).all() and (extent[1] <= np.array(figure.get_size_inches())).all()


def test_models_and_estimates_are_labelled():
    prediction = Prediction({"trainer0": "cuda:0", "trainer1": "cuda:1"})
    prediction.collective("all_reduce", [[0, 1]], Label("gradient", "backward", (("w", 8),)))
    text = words(replace(prediction.build(), estimated=frozenset({"table"})).matrix())
    assert "predicted" in text and "NCCL" in text and "depends on the data: table" in text


def test_a_displayed_figure_is_not_shown_again():
    assert run().plot()._repr_mimebundle_()["image/png"].startswith(b"\x89PNG")
    assert not pyplot.get_fignums()
