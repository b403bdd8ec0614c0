"""The replicated plan beside DDP, and ZeRO-3 beside FSDP2, on two trainers."""

import ctypes
import gc
import re
from pathlib import Path

import torch

from benchmarks import racing
from benchmarks.racing import Race, Training, rows_of
from benchmarks.report import Row, show
from benchmarks.workloads import DistilGPT2, EncoderLayers

PAIRS = ("replicated", "DDP", "<= 1.05"), ("ZeRO-3", "FSDP2", "<= 1")
RACES = (  # the workload, rounds, and steps in a round
    (EncoderLayers(rows=4, length=16, width=64), 30, 4),
    (EncoderLayers(rows=4, length=128, width=256), 9, 1),
    (DistilGPT2(rows=1, length=64), 12, 1),
)


def _status(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _peak(kind: str) -> float:
    """MiB at the peak of three steady steps, above what the process held before the model."""
    ctypes.CDLL(None).mallopt(-3, 64 * 1024)  # M_MMAP_THRESHOLD: freed tensors leave the process
    training = Training(EncoderLayers(rows=4, length=4, width=16, depth=1), kind)
    training.step(training.batch(4))  # loads the code
    gc.collect()
    before = torch.cuda.memory_allocated() / 2**20 if racing.GPUS else _status("VmRSS")
    training = Training(EncoderLayers(rows=4, length=32, width=512, depth=8), kind)
    x = training.batch(32)
    training.step(x)
    gc.collect()
    if racing.GPUS:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    for _ in range(3):
        training.step(x)
    return (torch.cuda.max_memory_allocated() / 2**20 if racing.GPUS else _status("VmHWM")) - before


def measure() -> list[Row]:
    rows = []
    with racing.contestants() as sides:
        for kind, peer, target in PAIRS:
            for workload, rounds, steps in RACES:
                timings = Race(workload, sides(kind, peer)).steady(rounds, steps)
                rows += rows_of(f"Step, {kind}, {workload}", timings, target)
    with racing.trainers(racing.BACKENDS[0]) as ours, racing.plain_processes() as theirs:
        peaks = max(ours(_peak, "ZeRO-3")), max(theirs(_peak, "FSDP2"))
    return [*rows, Row("Peak memory, ZeRO-3, 25M parameters", *peaks, "MiB", "FSDP2", "<= 1.1")]


if __name__ == "__main__":
    show(measure())
