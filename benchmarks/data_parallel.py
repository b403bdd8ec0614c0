"""The replicated plan beside DDP, and ZeRO-3 beside FSDP2, on two trainers."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import nbdist
from benchmarks.report import Row, show

ZERO3 = nbdist.Plan(place={"*": ("dp",), "*weight": ("dp", None)})
ROWS = 4


def _stepper(kind: str, blocks: int, width: int, length: int) -> Callable[[], None]:
    device = nbdist.comm.world().device
    torch.manual_seed(0)
    layers = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, device=device)
        for _ in range(blocks)
    ]
    model: nn.Module = nn.Sequential(*layers)
    if kind == "DDP":
        model = DistributedDataParallel(model)
    elif kind == "FSDP2":
        for module in (*layers, model):
            fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    if kind in ("replicated", "ZeRO-3"):
        nbdist.distribute(model, optimizer, ZERO3 if kind == "ZeRO-3" else None, name=kind)
    x = torch.randn(ROWS, length, width, device=device)

    def step() -> None:
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return step


def _times(kinds: tuple[str, str], width: int, length: int, rounds: int) -> list[float]:
    """Median milliseconds a step. The two take turns, so that noise strikes both."""
    steps = [_stepper(kind, 2, width, length) for kind in kinds]
    times: list[list[float]] = [[], []]
    for _ in range(rounds + 1):
        for step, taken in zip(steps, times, strict=True):
            dist.barrier()
            start = time.perf_counter()
            for _ in range(4):
                step()
            taken.append((time.perf_counter() - start) / 4 * 1e3)
    return [statistics.median(taken[1:]) for taken in times]


def _status(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _peak(kind: str) -> float:
    """MiB at the peak of three steady steps, above what the process held before the model."""
    ctypes.CDLL(None).mallopt(-3, 64 * 1024)  # M_MMAP_THRESHOLD: freed tensors leave the process
    _stepper(kind, 1, 16, 4)()  # loads the code
    gc.collect()
    cuda = nbdist.comm.world().device.type == "cuda"
    before = torch.cuda.memory_allocated() / 2**20 if cuda else _status("VmRSS")
    step = _stepper(kind, 8, 512, 32)
    step()
    gc.collect()
    if cuda:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    for _ in range(3):
        step()
    return (torch.cuda.max_memory_allocated() / 2**20 if cuda else _status("VmHWM")) - before


def measure() -> list[Row]:
    rows = []
    with nbdist.Cluster(workers=2) as cluster:
        for ours, peer, target in ("replicated", "DDP", "<= 1.05"), ("ZeRO-3", "FSDP2", "<= 1"):
            for width, length, rounds in (64, 16, 30), (256, 128, 8):
                times = cluster.call(_times, (ours, peer), width, length, rounds)["trainer0"]
                rows.append(Row(f"Step, {ours}, width {width}", *times, "ms", peer, target))
    peaks = []
    for kind in "ZeRO-3", "FSDP2":
        with nbdist.Cluster(workers=2) as cluster:
            peaks.append(max(cluster.call(_peak, kind).values()))
    return [*rows, Row("Peak memory, ZeRO-3, 25M parameters", *peaks, "MiB", "FSDP2", "<= 1.1")]


if __name__ == "__main__":
    show(measure())
