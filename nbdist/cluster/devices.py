"""Deciding how many workers there are, and which device and threads each gets."""

import contextlib
import numbers
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

Gpus = str | int | Sequence[int] | None
_IDLE_WORKER_BYTES = 250 * 2**20


@dataclass(frozen=True)
class Assignment:
    """Each worker's default device, in the notebook's numbering."""

    trainers: tuple[str, ...]
    servers: tuple[str, ...]
    gpu_count: int

    @property
    def devices(self) -> dict[str, str]:
        return {
            **{f"trainer{i}": device for i, device in enumerate(self.trainers)},
            **{f"ps{i}": device for i, device in enumerate(self.servers)},
        }

    @property
    def gpu_order(self) -> tuple[int, ...] | None:
        """All GPUs as workers see them: the trainers' first, for ``LOCAL_RANK`` to index."""
        if not self.gpu_count:
            return None
        used = [int(device[5:]) for device in self.trainers if device != "cpu"]
        return tuple(dict.fromkeys([*used, *range(self.gpu_count)]))

    def environment(self, name: str, inherited: dict[str, str], cores: int) -> dict[str, str]:
        """The variables that ``torchrun`` would set, and this worker's share of the machine."""
        env = dict(inherited)
        for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            env.pop(variable, None)
        if name.startswith("trainer"):
            env["RANK"] = env["LOCAL_RANK"] = name.removeprefix("trainer")
            env["WORLD_SIZE"] = env["LOCAL_WORLD_SIZE"] = str(len(self.trainers))
        env.setdefault("OMP_NUM_THREADS", str(max(1, cores // len(self.devices))))
        if self.gpu_order is not None and self.gpu_order != tuple(range(self.gpu_count)):
            visible = inherited.get("CUDA_VISIBLE_DEVICES")
            ids = visible.split(",") if visible else [str(i) for i in range(self.gpu_count)]
            env["CUDA_VISIBLE_DEVICES"] = ",".join(ids[i].strip() for i in self.gpu_order)
        return env


def assign(
    workers: int | None, ps: int, gpus: Gpus, ps_gpus: Gpus, device: str | None, gpu_count: int,
    memory: int | None = None,
) -> Assignment:  # fmt: skip
    """Check a request for workers against the ``gpu_count`` GPUs that the notebook sees."""
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f'device is "cpu" or "cuda", not {device!r}. Choose GPUs with -g 0,1.')
    if workers is not None:
        check_count(workers, 1, "trainers (-n)")
    check_count(ps, 0, "servers (--ps)")
    for_trainers, for_servers = _parse(gpus, gpu_count), _parse(ps_gpus, gpu_count)
    if device == "cpu" and for_trainers:
        raise ValueError("--device cpu and -g contradict each other. Leave one of them out.")
    if device == "cuda" and not gpu_count:
        raise ValueError(f"--device cuda needs a GPU, but {_visible(0)}. Use --device cpu.")
    if len(for_servers) > ps:
        raise ValueError(
            f"--ps-gpus names {len(for_servers)} GPU(s) for {ps} server(s). "
            f"Add --ps {len(for_servers)}."
        )
    if workers is not None and len(for_trainers) > workers:
        raise ValueError(f"-g names {len(for_trainers)} GPUs for {workers} trainer(s). Drop -n.")
    if not for_trainers and device != "cpu":
        everything = list(range(gpu_count))
        for_trainers = [gpu for gpu in everything if gpu not in for_servers] or everything
    workers = workers or len(for_trainers) or 2
    _check_memory(workers + ps, memory or count_memory())
    return Assignment(_deal(for_trainers, workers), _deal(for_servers, ps), gpu_count)


def count_gpus() -> int:
    """How many GPUs the notebook sees. Without a driver, this is known without importing torch."""
    drivers = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
    if "torch" not in sys.modules and not any(map(os.path.exists, drivers)):
        return 0
    import torch

    return torch.cuda.device_count()


def count_cores() -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = file.read().split()
        return max(1, min(cores or 1, int(quota) // int(period)))
    except (OSError, ValueError):
        return cores or 1


def _deal(gpus: list[int], count: int) -> tuple[str, ...]:
    return tuple(f"cuda:{gpus[i % len(gpus)]}" if gpus else "cpu" for i in range(count))


def check_count(count: object, least: int, what: str) -> None:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < least:
        raise ValueError(
            f"The number of {what} must be a whole number, at least {least}: {count!r}."
        )


def count_memory() -> int:
    """The bytes that are available, within this container's limit."""
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as limit:
        available = min(available, int(limit.read()))
    return available


def _check_memory(count: int, available: int) -> None:
    if count * _IDLE_WORKER_BYTES > available:
        raise ValueError(
            f"{count} workers need about {count * _IDLE_WORKER_BYTES / 2**30:.1f} GiB of memory "
            f"just to import torch, and {available / 2**30:.1f} GiB is available: too many. Start "
            f"at most {available // _IDLE_WORKER_BYTES}, or study large meshes with nbdist.explain."
        )


def _parse(gpus: Gpus, gpu_count: int) -> list[int]:
    if gpus is None:
        return []
    items = str(gpus).strip("[]").split(",") if isinstance(gpus, str | int) else gpus
    try:
        chosen = [int(str(item).strip().removeprefix("cuda:")) for item in items]
    except ValueError:
        raise ValueError(f"GPUs are given by number, such as 0,1; not as {gpus!r}.") from None
    for gpu in chosen:
        if not 0 <= gpu < gpu_count:
            remedy = "Choose among those" if gpu_count else "Leave the option out to use the CPU"
            raise ValueError(f"There is no GPU {gpu}: {_visible(gpu_count)}. {remedy}.")
    return chosen


def _visible(count: int) -> str:
    text = (
        f"this notebook sees GPUs 0 to {count - 1}" if count else "this notebook sees no CUDA GPU"
    )
    if (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        text += f" (CUDA_VISIBLE_DEVICES={setting!r})"
    return text
