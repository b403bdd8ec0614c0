"""The memory that loading and saving SmolLM2-135M take, in float32 on 4 trainers under ZeRO-3.

The notebook's process reads each trainer's anonymous resident memory every millisecond. Pages of
the weights file are left out: they are the page cache's, and shared.
"""

import re
import tempfile
import threading
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

import nbdist
from benchmarks.report import Row, show

NAME, TRAINERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4


@cache
def blank_model():
    import transformers

    config = transformers.AutoConfig.from_pretrained(NAME)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def sizes() -> list[int]:
    return [param.nbytes for param in blank_model().parameters()]


def load() -> None:
    nbdist.distribute(blank_model(), None, nbdist.presets.zero3(blank_model()), weights=NAME)


def save(folder: str) -> None:
    nbdist.job.find("model").save_pretrained(folder)


def private_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))


def growth(pids: list[int], work: Callable[[], object]) -> int:
    """The most that any one of the processes grows."""
    before, most = {pid: private_bytes(pid) for pid in pids}, 0
    thread = threading.Thread(target=work)
    thread.start()
    while thread.is_alive():
        most = max(most, *(private_bytes(pid) - before[pid] for pid in pids))
        time.sleep(0.001)
    return most


def measure() -> list[Row]:
    from benchmarks import pretrained  # By name, so that the workers share one module's state.

    with tempfile.TemporaryDirectory() as folder, nbdist.Cluster(TRAINERS, device="cpu") as cluster:
        each, pids = cluster.call(pretrained.sizes)["trainer0"], list(cluster.pids.values())
        loading = growth(pids, lambda: cluster.call(pretrained.load))
        saving = growth(pids, lambda: cluster.call(pretrained.save, folder))
        assert Path(folder, "model.safetensors.index.json").exists()
    allowed = (1.25 * sum(each) / TRAINERS + max(each)) / 2**20
    peer = "1.25 shares and the largest tensor"
    return [
        Row("Memory growth, `weights=`", loading / 2**20, allowed, "MiB", peer, "<= 1"),
        Row("Memory growth, `save_pretrained`", saving / 2**20, allowed, "MiB", "the same", "<= 1"),
    ]


if __name__ == "__main__":
    show(measure())
