"""What it costs to work in distributed cells, beside ipyparallel and torchrun, with 2 trainers."""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

import nbdist
from benchmarks.report import Row, show
from tests.support.kernel import Kernel

SUM = "t = torch.ones(1); dist.all_reduce(t); assert t.item() == 2"
PEER_START = """
import ipyparallel
peer = ipyparallel.Cluster(n=2, log_level=50)
client = peer.start_and_connect_sync(activate=True)
"""
PEER_SUM = f"""%%px
import torch, torch.distributed as dist
dist.init_process_group("gloo", "file://STORE", rank=id, world_size=2)
{SUM}
"""
DDP = """
import statistics, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
layers = [layer for _ in range(4) for layer in (torch.nn.Linear(512, 512), torch.nn.ReLU())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
batch = torch.randn(64, 512)

def step_times(count):
    times = []
    for _ in range(count):
        start = time.perf_counter()
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    return times
"""
# Both ranks wait on a pipe between rounds, so that the two sides can take turns.
DDP_ROUNDS = """
import sys
with open(f"{sys.argv[1]}/go{dist.get_rank()}") as rounds:
    for count in rounds:
        times = step_times(int(count))
        if dist.get_rank() == 0:
            print(*times, flush=True)
"""


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _round_trip(kernel: Kernel, code: str) -> float:
    """From a front end's sending a cell to its getting the reply."""
    start = time.perf_counter()
    reply = kernel.client.execute(code, reply=True, timeout=60)
    assert reply["content"]["status"] == "ok", reply
    return time.perf_counter() - start


def starting_and_trivial_cells() -> list[Row]:
    """Each side has a fresh kernel, and pays for its own imports."""
    with Kernel(load=False) as ours, Kernel(load=False) as theirs:
        with tempfile.TemporaryDirectory() as folder:
            cells = ["%load_ext nbdist\n%dist_init -n 2 --device cpu", f"%%distributed\n{SUM}"]
            start = _seconds(lambda: [ours.run(cell) for cell in cells])
            cells = [
                PEER_START + "client[:].scatter('id', [0, 1], flatten=True, block=True)",
                PEER_SUM.replace("STORE", f"{folder}/store"),
            ]
            peer_start = _seconds(lambda: [theirs.run(cell) for cell in cells])
        try:
            rounds = [
                (_round_trip(ours, "%%distributed\nx = 1"), _round_trip(theirs, "%%px\nx = 1"))
                for _ in range(100)
            ]
        finally:
            theirs.run("peer.stop_cluster_sync()")
    cell, peer_cell = (statistics.median(side) * 1000 for side in zip(*rounds, strict=True))
    return [
        Row("Start to first all-reduce", start, peer_start, "s", "ipyparallel", "<= 0.4"),
        Row("A trivial cell", cell, peer_cell, "ms", "ipyparallel", "<= 1"),
    ]


def ddp_step() -> list[Row]:
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder, nbdist.Cluster(2, device="cpu") as cluster:
        Path(folder, "train.py").write_text(DDP + DDP_ROUNDS)
        for rank in (0, 1):
            os.mkfifo(f"{folder}/go{rank}")
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr"]
        with (
            subprocess.Popen(
                [*launch, "127.0.0.1", "--nproc-per-node=2", f"{folder}/train.py", folder],
                env={**os.environ, "OMP_NUM_THREADS": str(cluster.pull("torch.get_num_threads()"))},
                stdout=subprocess.PIPE,
                text=True,
            ) as torchrun,
            open(f"{folder}/go0", "w") as first,
            open(f"{folder}/go1", "w") as second,
        ):
            assert torchrun.stdout is not None
            cluster.run(DDP)
            for _ in range(61):
                cluster.run("times = step_times(6)")
                ours.append(statistics.mean(cluster.pull("times")))
                for pipe in (first, second):
                    print(6, file=pipe, flush=True)
                theirs.append(statistics.mean(map(float, torchrun.stdout.readline().split())))
        assert cluster.traffic().total(kind="gradient") > 0, "the meter was off"
    step, peer_step = (statistics.median(side[1:]) * 1000 for side in (ours, theirs))
    return [Row("A DDP step in a cell, metered", step, peer_step, "ms", "torchrun", "<= 1.03")]


def idling_and_failing() -> list[Row]:
    with nbdist.Cluster(2, ps=1, device="cpu") as cluster:
        cluster.run(SUM)
        workers = [psutil.Process(pid) for pid in cluster.pids.values()]
        for worker in workers:
            worker.cpu_percent()
        time.sleep(5)
        idle = max(worker.cpu_percent() for worker in workers)

        def fail(code: str) -> None:
            try:
                cluster.run(code)
            except nbdist.WorkerError:
                return
            raise AssertionError("the cell did not fail")

        raised = max(_seconds(lambda: fail(f"assert rank == 0\n{SUM}")) for _ in range(5))
        died = _seconds(lambda: fail(f"import os\nif rank: os.abort()\n{SUM}"))

    with Kernel() as kernel:
        kernel.run("%dist_init -n 2 --device cpu\n%sync")
        processes = psutil.Process(kernel.pid).children(recursive=True)

        def kill_kernel() -> None:
            os.kill(kernel.pid, signal.SIGKILL)
            while any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes):
                time.sleep(0.01)

        gone = _seconds(kill_kernel)
    return [
        Row("An idle worker's share of a core", idle, None, "%", target="< 1 %"),
        Row("Exception to report, with a peer blocked", raised, None, "s", target="< 2 s"),
        Row("A worker's death to report", died, None, "s", target="< 2 s"),
        Row("Killed kernel to last worker gone", gone, None, "s", target="< 5 s"),
    ]


def measure() -> list[Row]:
    return [*starting_and_trivial_cells(), *ddp_step(), *idling_and_failing()]


if __name__ == "__main__":
    show(measure())
