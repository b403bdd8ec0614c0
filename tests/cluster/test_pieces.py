"""The parts that need no process: devices, selectors, reads and merging."""

import functools
import io
import logging
import random

import pytest
from tqdm import tqdm

from nbdist.cluster.devices import assign
from nbdist.cluster.fingerprints import fingerprint
from nbdist.cluster.output import Output
from nbdist.cluster.reads import reads_of_cell
from nbdist.cluster.screen import Screen
from nbdist.cluster.selectors import abbreviate, select
from nbdist.ui.magics_input import split_pulls

WORKERS = ("trainer0", "trainer1", "trainer2", "trainer3", "ps0", "ps1")


def assigned(workers=None, ps=0, gpus=None, ps_gpus=None, device=None, count=4):
    return assign(workers, ps, gpus, ps_gpus, device, count)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "cuda:0 cuda:1 cuda:2 cuda:3"),
        ({"count": 0, "ps": 1}, "cpu cpu cpu"),
        ({"device": "cpu"}, "cpu cpu"),
        ({"gpus": "3,1"}, "cuda:3 cuda:1"),
        ({"workers": 3, "gpus": [2]}, "cuda:2 cuda:2 cuda:2"),
        ({"ps": 1, "ps_gpus": 0}, "cuda:1 cuda:2 cuda:3 cuda:0"),
        ({"ps": 1, "ps_gpus": "0", "count": 1}, "cuda:0 cuda:0"),
    ],
)
def test_devices_are_dealt_out(options, expected):
    assert " ".join(assigned(**options).devices.values()) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": "4"}, "GPUs 0 to 3"),
        ({"gpus": "a"}, "by number"),
        ({"gpus": "0", "device": "cpu"}, "contradict"),
        ({"workers": 1, "gpus": "0,1"}, "2 GPUs for 1"),
        ({"ps_gpus": "0"}, "--ps 1"),
        ({"workers": 1.5}, "whole number"),
    ],
)
def test_impossible_devices_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        assigned(**options)


def test_local_rank_indexes_the_chosen_gpus_and_threads_are_divided():
    assignment = assigned(gpus="3,1", ps=1)
    env = assignment.environment("trainer1", {"CUDA_VISIBLE_DEVICES": "4,5,6,GPU-x"}, cores=13)
    assert env["CUDA_VISIBLE_DEVICES"] == "GPU-x,5,4,6"
    assert (env["LOCAL_RANK"], env["OMP_NUM_THREADS"]) == ("1", "4")
    server = assignment.environment("ps0", {"RANK": "9", "OMP_NUM_THREADS": "2"}, cores=13)
    assert ("RANK" in server, server["OMP_NUM_THREADS"]) == (False, "2")


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (None, "trainer0-3"),
        ("*", "trainer0-3, ps0-1"),
        (0, "trainer0"),
        ("[0,2-3]", "trainer0,2-3"),
        (["ps1", 1, "1"], "trainer1, ps1"),
        ("trainer[02]", "trainer0,2"),
        (range(2), "trainer0-1"),
    ],
)
def test_selectors(selector, expected):
    assert abbreviate(select(selector, WORKERS)) == expected


@pytest.mark.parametrize("selector", [4, -1, "3-1", "0-99999999999", [], "", "gpu*", 1.0, True])
def test_bad_selectors_are_refused(selector):
    with pytest.raises((ValueError, TypeError), match=r"worker|selector|range"):
        select(selector, WORKERS)


@pytest.mark.parametrize(
    ("cell", "surely", "maybe"),
    [
        ("a = b; a", "b", ""),
        ("a = a.to(b); c += 1", "a b c", ""),
        ("for a in b: c = a + d\nc", "b d", "c"),
        ("if a: b = 1\nelse: b = c\nb", "a", "c"),
        ("import a.b, c as d\na, d", "", ""),
        ("with a as b: b", "a", ""),
        ("def f(a=b):\n    return a + c + f()", "b", "c"),
        ("class A(B):\n    def f(self): return c", "B", "c __name__"),
        ("%time a = b\n!echo {c.d} $e\na", "b get_ipython", "c e"),
        ("%%timeit -n 3\na()", "a get_ipython", ""),
        ("await a", "a", ""),
        ("a(", "", ""),
    ],
)
def test_what_a_cell_reads(cell, surely, maybe):
    reads = reads_of_cell(cell)
    assert (reads.surely, reads.maybe) == (set(surely.split()), set(maybe.split()))


class Recorder(Screen):
    text = ""

    def write(self, stream, text):
        self.text += text


@pytest.mark.parametrize("seed", range(20))
def test_merging_keeps_each_workers_lines_in_order(seed):
    rng, screen, now = random.Random(seed), Recorder(), [0.0]
    workers = WORKERS[:3]
    output = Output(workers, screen, clock=lambda: now[0])
    written = {worker: [rng.choice("abc") for _ in range(30)] for worker in workers}
    left = {worker: list(lines) for worker, lines in written.items()}
    while waiting := [worker for worker in workers if left[worker]]:
        worker = rng.choice(waiting)
        output.add(worker, "stream", ("stdout", [left[worker].pop(0), "\n"]))
        now[0] += rng.random() / 10
        output.show_due()
    for worker in workers:
        output.finish(worker)
    shown = [line[len("[trainer") :].split("] ") for line in screen.text.splitlines()]
    assert len(shown) < 90
    for worker in workers:
        assert [text for ranks, text in shown if worker in select(ranks, workers)] == written[
            worker
        ]


def test_a_line_from_one_worker_does_not_keep_the_rest_from_merging():
    screen = Recorder()
    output = Output(WORKERS[:2], screen)
    output.add("trainer0", "stream", ("stdout", ["only\nboth\nunfinished"]))
    output.add("trainer1", "stream", ("stdout", ["both\n"]))
    for worker in WORKERS[:2]:
        output.finish(worker)
    assert screen.text == "[trainer0] only\n[trainer0-1] both\n[trainer0] unfinished\n"


@pytest.mark.parametrize("leave", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_nested_bars_end_as_on_a_terminal_however_their_text_is_cut(leave, seed):
    rng, screen, now = random.Random(seed), Recorder(), [0.0]
    output = Output(WORKERS[:2], screen, clock=lambda: now[0])
    scripts = {}
    for worker in WORKERS[:2]:
        writes = scripts[worker] = []
        file = io.StringIO()
        file.write = writes.append
        for _ in tqdm(range(2), "outer", file=file, mininterval=0):
            list(tqdm(range(3), "inner", file=file, mininterval=0, leave=leave))
    while any(scripts.values()):
        for worker, writes in scripts.items():
            output.add(worker, "stream", ("stderr", ["".join(writes[:3])]))
            del writes[:3]
        now[0] += rng.uniform(0.03, 0.1)
        output.show_due()
    for worker in scripts:
        output.add(worker, "stream", ("stdout", ["done\n"]))
        output.finish(worker)
    assert "outer" in screen.text.partition("outer: 100%")[0]  # it was shown while it ran
    lines = [line.rpartition("\r")[2][:24].rstrip() for line in screen.text.split("\n")[:-1]]
    ends = ["inner: 100%"] * 2 * leave + ["outer: 100%", "done"]
    assert lines == [f"[trainer0-1] {end}" for end in ends]


@pytest.mark.parametrize(
    "arguments",
    [
        ["a", "b,", "c"],
        ["w=m.weight[0, :2]", "--on", "1"],
        ["--on=1", "w = a + b", "c"],
        ["w=f(1, k=2)", "s='a  b=c --on'", "x=a if b else c", "y=a == b"],
        ["w=a is not b", "index", "--on=ps0"],
    ],
)
def test_the_arguments_of_a_pull(arguments):
    assert split_pulls(" ".join(arguments) + "  # a comment") == arguments


class Holder:
    __slots__ = ("__dict__", "slot")
    size = property(lambda self: self._size, lambda self, size: setattr(self, "_size", size))

    @functools.cached_property
    def cached(self):
        return 1


@pytest.mark.parametrize(
    ("edit", "noticed"),
    [
        ("one.slot = 2", True),
        ("one.size = 2", True),
        ("one.parts[0]['a'].x = 1", True),
        ("del one.log", True),
        ("one.cached", False),
        ("one._private = 1", False),
        ("one.log.setLevel(one.log.level + 1)", False),
    ],
)
def test_which_edits_of_an_object_are_noticed(edit, noticed):
    one = Holder()
    one.slot, one.size, one.itself, one.log = 1, 1, one, logging.getLogger("held")
    one.parts = [{"a": Holder()}]
    before = fingerprint(one)
    exec(edit)
    assert (fingerprint(one) != before) == noticed
