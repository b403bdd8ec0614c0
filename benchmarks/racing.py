"""Timing training steps: nbdist on its trainers, and each peer in plain PyTorch processes.

A peer in a cell would pay for nbdist's meter. All sides see the same batches, must report the same
losses, and take turns in a rotating order, so that the machine's drift strikes them alike.
"""

import gc
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel

import nbdist
from benchmarks.report import Row
from benchmarks.workloads import Workload

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints as it starts and stops

GPUS = min(2, torch.cuda.device_count())
BACKENDS = ("nccl",) if GPUS else ("channel", "gloo")
"""nbdist's backends on this machine. The peers use the last."""

Call = Callable[..., list[Any]]
"""Calls a function in each process of one side, and gives their results."""


class Timing(NamedTuple):
    """A step's milliseconds, on the clock and of its process's CPU time."""

    wall: float
    cpu: float


@contextmanager
def trainers(backend: str) -> Iterator[Call]:
    settings = {"NBDIST_BACKEND": "gloo"} if backend == "gloo" else {}
    with mock.patch.dict(os.environ, settings, NBDIST_SHARED_GPU_NCCL="1"):
        cluster = nbdist.Cluster(workers=2, gpus=list(range(GPUS)) or None, namespace={})
    with cluster:
        yield lambda *call: list(cluster.call(*call).values())


@contextmanager
def plain_processes(count: int = 2) -> Iterator[Call]:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, spawn, _join, (folder, rank, count)))
            for rank in range(count)
        ]
        yield lambda *call: [done.result() for done in [pool.submit(*call) for pool in pools]]


def _join(folder: str, rank: int, count: int) -> None:
    """Set up as a trainer is. Linux shares busy cores among sessions, so each has its own."""
    os.setsid()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    threads = os.environ.get("OMP_NUM_THREADS") or max(1, len(os.sched_getaffinity(0)) // 2)
    torch.set_num_threads(int(threads))
    gc.freeze()
    if GPUS:
        torch.cuda.set_device(rank % GPUS)
    if GPUS == 1:  # NCCL lets ranks share a GPU if it takes them for different hosts
        os.environ.update(NCCL_HOSTID=f"peer{rank}", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(BACKENDS[-1], f"file://{folder}/store", rank=rank, world_size=count)


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()
    os._exit(1)


class Training:
    """One process's part in training a workload with AdamW."""

    current: "Training"

    def __init__(
        self, workload: Workload, kind: str, compiled: bool = False, dtype: str | None = None
    ) -> None:
        self.workload, self.kind, self.device = workload, kind, "cuda" if GPUS else "cpu"
        self.generator = torch.Generator().manual_seed(0)
        torch.manual_seed(0)
        self.model = model = workload.build().to(self.device)
        for block in workload.blocks(model) if compiled else ():
            block.compile()
        if kind == "DDP":
            self.model = DistributedDataParallel(model)
        elif kind == "FSDP2":
            policy = MixedPrecisionPolicy(getattr(torch, dtype) if dtype else None)
            for module in (*workload.blocks(model), model):
                fully_shard(module, mp_policy=policy)
        elif kind == "parallelize_module":
            mesh = init_device_mesh(self.device, (2,))
            for block in workload.blocks(model):
                columns, rows = workload.columns_and_rows(block)
                styles = {name: parallel.ColwiseParallel() for name in columns}
                styles |= {name: parallel.RowwiseParallel() for name in rows}
                parallel.parallelize_module(block, mesh, styles)
        # One foreach call can't mix DTensors with plain tensors.
        foreach = False if kind == "parallelize_module" else None
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-4, foreach=foreach)
        if kind == "replicated":
            nbdist.distribute(model, self.optimizer)
        elif kind == "ZeRO-3":
            plan = nbdist.presets.zero3(model).replace(param_dtype=dtype)
            nbdist.distribute(model, self.optimizer, plan)
        elif kind == "expert parallel":
            nbdist.distribute(model, self.optimizer, nbdist.presets.expert_parallel(model))
        elif kind == "tensor parallel":
            plan = nbdist.Plan(mesh={"tp": 2}, place=workload.tensor_parallel_pins())
            nbdist.distribute(model, self.optimizer, plan)

    def batch(self, length: int) -> torch.Tensor:
        """`parallelize_module` needs all rows on both ranks, so it is spared joining them."""
        x = self.workload.batch(length, self.generator).to(self.device)
        return x if self.kind == "parallelize_module" else x.chunk(2)[dist.get_rank()]

    def step(self, x: torch.Tensor) -> float:
        loss = self.workload.loss(self.model, x)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def _begin(training: type[Training], workload: Workload, *setup: Any) -> None:
    Training.current = training(workload, *setup)
    gc.collect()


def _turn(lengths: Sequence[int]) -> tuple[float, float, float]:
    """The mean milliseconds of a step, on the clock and of CPU time; and the last loss."""
    training = Training.current
    batches = [training.batch(length) for length in lengths]
    dist.barrier()
    wall, cpu = time.perf_counter(), time.process_time()
    losses = [training.step(x) for x in batches]
    scale = 1e3 / len(batches)
    return (time.perf_counter() - wall) * scale, (time.process_time() - cpu) * scale, losses[-1]


def _backends_in_a_step(length: int) -> set[str]:
    """Those of c10d's backends that PyTorch's profiler sees at work."""
    x = Training.current.batch(length)
    with torch.autograd.profiler.profile() as profile:
        Training.current.step(x)
    names = {event.name().partition(":")[0] for event in profile.kineto_results.events()}
    return names & {"gloo", "nccl"}


class Side(NamedTuple):
    """``backend`` is what its tensors must travel by; None for a process that is alone."""

    call: Call
    kind: str
    backend: str | None
    compiled: bool = False
    dtype: str | None = None
    """Of compute and of gathers, if it is not float32."""


@contextmanager
def contestants() -> Iterator[Callable[[str, str], dict[str, Side]]]:
    """Gives ``sides(kind, peer)``: nbdist's ``kind`` on each backend, and then the peer."""
    with ExitStack() as stack:
        ours = {backend: stack.enter_context(trainers(backend)) for backend in BACKENDS}
        theirs = stack.enter_context(plain_processes())
        yield lambda kind, peer: {
            **{backend: Side(call, kind, backend) for backend, call in ours.items()},
            peer: Side(theirs, peer, BACKENDS[-1]),
        }


def rows_of(work: str, timings: Mapping[str, Timing], target: str | None) -> list[Row]:
    """A row for each backend. On the peer's own, the target is to be level with it."""
    *backends, peer = timings
    targets = {"channel": target, "gloo": target and "<= 1.03"}
    return [
        Row(
            f"{work}, {backend}",
            timings[backend].wall,
            timings[peer].wall,
            "ms",
            peer,
            targets.get(backend) or "",
        )
        for backend in backends
    ]


class Race:
    """Builds a workload on each side. Its first step is untimed, and so is a second, profiled."""

    def __init__(
        self, workload: Workload, sides: Mapping[str, Side], training: type[Training] = Training
    ) -> None:
        self.workload, self.sides = workload, sides
        for name, side in sides.items():
            side.call(_begin, training, workload, side.kind, side.compiled, side.dtype)
            side.call(_turn, [workload.length])
            seen = side.call(_backends_in_a_step, workload.length)[0]
            wanted = {side.backend} - {"channel", None}
            if not GPUS and seen != wanted:
                raise RuntimeError(f"{name} used {seen or 'no c10d backend'}, not {side.backend}.")

    def steady(self, rounds: int, steps: int) -> dict[str, Timing]:
        return self.run([[self.workload.length] * steps] * rounds)

    def run(self, rounds: Sequence[Sequence[int]]) -> dict[str, Timing]:
        """Each side's median over rounds, each of which lists the lengths of its steps."""
        names = list(self.sides)
        tolerance = 1e-2 if any(side.dtype for side in self.sides.values()) else 1e-3
        timings: dict[str, list[Timing]] = {name: [] for name in names}
        for number, lengths in enumerate(rounds):
            first, losses = number % len(names), {}
            for name in names[first:] + names[:first]:
                walls, cpus, own = zip(*self.sides[name].call(_turn, lengths), strict=True)
                timings[name].append(Timing(max(walls), max(cpus)))
                losses[name] = statistics.mean(own)
            if not all(abs(loss / losses[names[0]] - 1) < tolerance for loss in losses.values()):
                raise RuntimeError(
                    f"The sides must do the same work, but their losses are {losses}."
                )
        return {
            name: Timing(*map(statistics.median, zip(*own, strict=True)))
            for name, own in timings.items()
        }
