"""The editor on 1,000 tensors, the cost of an open TrafficView, and a live edit beside a relaunch.

The editor's figures are the kernel's share: up to the JSON that goes to the browser.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

import nbdist
from benchmarks.report import Row, show

JOB = """
import torch, nbdist
layers = [torch.nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(2)]
model = torch.nn.Sequential(*layers).to(nbdist.comm.world().device)
optimizer = torch.optim.AdamW(model.parameters())
job = nbdist.distribute(model, optimizer, plan)
x = torch.randn(4, 32, 128, device=nbdist.comm.world().device)

def step():
    loss = model(x).square().mean()
    job.log(loss=loss)
    loss.backward(); optimizer.step(); optimizer.zero_grad()

step()
"""
MOVED = "0.linear1.weight"


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.up(x).relu())


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _large_model() -> list[Row]:
    model = nn.Sequential(*(Block(16) for _ in range(250)))
    optimizer = torch.optim.AdamW(model.parameters())

    def opened() -> nbdist.PlacementEditor:
        editor = nbdist.PlacementEditor(
            model, (torch.zeros(2, 16),), optimizer=optimizer, workers=4, ps=2
        )
        json.dumps(editor.get_state())
        editor._repr_mimebundle_()
        return editor

    start = time.perf_counter()
    editor = opened()
    opening = time.perf_counter() - start
    first_edit = _seconds(lambda: editor.place("0.up.weight", "ps0"))
    assert editor.state["tracing"], "the first edit is to be timed during the trace"
    assert editor.error is None
    traced = time.perf_counter() - start

    def preview(placement: object) -> float:
        def edit(block: int) -> None:
            editor.place(f"{block}.up.weight", placement)
            assert editor.error is None and editor.state["summary"], editor.error
            json.dumps(editor.state)

        editor.discard()
        editor.set_mesh({"dp": 2, "tp": 2} if placement == ("tp", None) else {"dp": 4})
        return 1e3 * statistics.median(_seconds(partial(edit, block)) for block in range(7))

    name = "Editor, 1,000 tensors"
    return [
        Row(f"{name}: open", 1e3 * opening, None, "ms", target="< 1,000 ms"),
        Row(f"{name}: the first edit", 1e3 * first_edit, None, "ms", target="< 300 ms"),
        Row(f"{name}: until the first prediction", 1e3 * traced, None, "ms"),
        Row(f"{name}: preview a server pin", preview("ps0"), None, "ms", target="< 300 ms"),
        Row(f"{name}: preview a tp pin", preview(("tp", None)), None, "ms", target="< 300 ms"),
    ]


def _watched(cluster: nbdist.Cluster, rounds: int = 16, seconds: float = 3.0) -> Row:
    """Watched and unwatched spells take turns, so that noise strikes both."""

    def step_time() -> float:
        first, start = cluster.job_info().step, time.perf_counter()
        time.sleep(seconds)
        return 1e3 * (time.perf_counter() - start) / (cluster.job_info().step - first)

    plain, watched = [], []
    for _ in range(rounds):
        plain.append(step_time())
        view = nbdist.TrafficView(cluster=cluster)
        view.observe(lambda change: json.dumps(change.new), "state")
        watched.append(step_time())
        view.close()
    ours, peer = statistics.median(watched), statistics.median(plain)
    return Row("A step with a TrafficView open", ours, peer, "ms", "without", "<= 1.05")


def _edited(cluster: nbdist.Cluster) -> Row:
    editor = nbdist.PlacementEditor(cluster=cluster)
    times = []
    for placement in ["ps0", None] * 3 + ["ps0"]:
        editor.place(MOVED, placement)
        times.append(_seconds(editor.apply))
    editor.close()
    cluster.interrupt()
    ours = 1e3 * statistics.median(times[::2])
    return Row("Move a tensor to a server", ours, 1e3 * _relaunch(), "ms", "torchrun", "<= 0.1")


def _followed(cluster: nbdist.Cluster) -> Row:
    editor, times = nbdist.PlacementEditor(cluster=cluster), []

    def follow(origin: str) -> None:
        while editor.state["rows"][MOVED]["origin"] != origin:
            time.sleep(0.01)

    for place in [{MOVED: "ps0"}, {}] * 3:
        cluster.apply(nbdist.Plan(place=place))
        times.append(_seconds(partial(follow, "pinned" if place else "inferred")))
    editor.close()
    name = "The editor follows a change from code, at worst"
    return Row(name, 1e3 * max(times), None, "ms", target="< 2,000 ms")


def _relaunch() -> float:
    """Seconds until the same job, with the tensor on a server, has taken its first step."""
    start = f"import nbdist\nnbdist.init(ps=1)\nplan = nbdist.Plan(place={{{MOVED!r}: 'ps0'}})"
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "job.py")
        script.write_text(f"{start}{JOB}import time\nprint('stepped', time.time())\n")
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
        launched = time.time()
        done = subprocess.run([*command, script], capture_output=True, text=True, check=True)
    return max(map(float, re.findall(r"stepped ([\d.]+)", done.stdout))) - launched


def measure() -> list[Row]:
    rows = _large_model()
    with nbdist.Cluster(2, ps=1, namespace={"plan": None}) as cluster:
        cluster.run(JOB)
        cluster.run("while True: step()", background=True)
        return [*rows, _watched(cluster), _followed(cluster), _edited(cluster)]


if __name__ == "__main__":
    show(measure())
