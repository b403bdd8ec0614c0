"""Measure a `Hardware` on the trainers. All of them work at once, as they do in training."""

import statistics
import time
from collections.abc import Callable
from math import ceil, log2

import torch
from torch import nn

from nbdist import comm
from nbdist._torch.planner import KernelCounter
from nbdist.planner.hardware import Hardware

_SECONDS = 0.15
"""About how long each quantity is timed for."""


def calibrate() -> Hardware:
    """*Together.* The transfers are control messages, so they are not in the traffic plots."""
    here = comm.world()
    everyone = comm.group(range(len(here.trainers)), "calibration")
    on_gpu = here.device.type == "cuda"
    usual = Hardware.named("a100" if on_gpu else "cpu")
    with torch.random.fork_rng(devices=[here.device] * on_gpu), torch.device(here.device):
        clock = _Clock(everyone, here.device)
        flops = _flops(clock, 4096 if on_gpu else 512, torch.float32)
        # Most CPUs have no quick 16-bit products, and some take minutes over a large one.
        half = _flops(clock, 4096 if on_gpu else 128, torch.float16 if on_gpu else torch.bfloat16)
        hardware = usual.replace(
            name="measured",
            flops=flops,
            half_flops=half,
            memory_bandwidth=_memory_bandwidth(clock, 1 << (26 if on_gpu else 21)),
            op_time=_op_time(clock),
            memory=torch.cuda.mem_get_info(here.device)[1] if on_gpu else None,
            server_bandwidth=_server_bandwidth(clock) if on_gpu else None,
        )
        near = [rank for rank, name in enumerate(here.trainers) if here.same_host(name)]
        hosts = everyone.share_object(near, "calibrating")
        spread = len(near) < everyone.size
        hardware = hardware.replace(host_size=len(hosts[0]) if spread else None)
        if all(len(host) > 1 for host in hosts):
            host = comm.group(near, "calibration")
            latency, call_time, bandwidth = _link(clock, host, on_gpu)
            exchange = clock(lambda: host.share(b"", "calibrating"))
            hardware = hardware.replace(
                latency=latency,
                call_time=call_time,
                bandwidth=bandwidth,
                host_latency=exchange / ceil(log2(host.size)),
            )
        if spread:
            latency, _, bandwidth = _link(clock, everyone, on_gpu)
            hardware = hardware.replace(
                network_latency=latency * everyone.size / len(set(map(tuple, hosts))),
                network_bandwidth=bandwidth / len(hosts[0]),
            )
    return everyone.share_object(hardware, "calibrating")[0]


def all_reduce_speed() -> tuple[float, float]:
    """*Together.* A hop's latency and the bus bandwidth among all trainers, on their devices."""
    here = comm.world()
    everyone = comm.group(range(len(here.trainers)), "calibration")
    with torch.device(here.device):
        clock = _Clock(everyone, here.device)
        latency, _, bandwidth = _link(clock, everyone, here.device.type == "cuda")
    return latency, bandwidth


class _Clock:
    def __init__(self, everyone: comm.Group, device: torch.device) -> None:
        self._everyone, self._device = everyone, device

    def __call__(self, work: Callable[[], object]) -> float:
        """The seconds that ``work`` takes the slowest trainer: the median of five runs."""
        work()
        repeats = max(1, min(500, round(_SECONDS / 5 / self._run(work, 1))))
        return statistics.median(self._run(work, repeats) for _ in range(5))

    def _run(self, work: Callable[[], object], repeats: int) -> float:
        self._everyone.share(b"", "calibrating")
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        taken = (time.perf_counter() - start) / repeats
        return max(self._everyone.share_object(taken, "calibrating"))


def _flops(clock: _Clock, size: int, dtype: torch.dtype) -> float:
    matrix = torch.randn(size, size, dtype=dtype)
    return 2 * size**3 / clock(lambda: matrix @ matrix)


def _memory_bandwidth(clock: _Clock, count: int) -> float:
    first, second = torch.rand(count), torch.rand(count)
    return 6 * first.nbytes / clock(lambda: (first * second).add_(second))


def _server_bandwidth(clock: _Clock) -> float:
    """A push's way: from the GPU to pinned memory, and from there to memory that a server reads."""
    gradient = torch.zeros(1 << 22)
    pinned = torch.empty_like(gradient, device="cpu", pin_memory=True)
    shared = torch.empty_like(gradient, device="cpu")
    return gradient.nbytes / clock(lambda: shared.copy_(pinned.copy_(gradient)))


def _op_time(clock: _Clock) -> float:
    """From the forward and backward of a model so small that its kernels take no time."""
    layers = [layer for _ in range(8) for layer in (nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU())]
    model, batch = nn.Sequential(*layers), torch.randn(2, 4, 8)

    def step() -> None:
        with torch.enable_grad():
            torch.autograd.grad(model(batch).sum(), list(model.parameters()))

    with KernelCounter() as counter:
        step()
    return clock(step) / counter.ops


def _link(clock: _Clock, group: comm.Group, on_gpu: bool) -> tuple[float, float, float]:
    """A hop's latency, a call's own time and the bandwidth, from two sizes of all-reduce."""
    small, large = torch.zeros(group.size), torch.zeros(1 << (24 if on_gpu else 20))
    quick = clock(lambda: group.all_reduce(small, None).wait())
    slow = clock(lambda: group.all_reduce(large, None).wait())
    hops = 2 * (group.size - 1)
    latency = quick / (hops + 1)
    return latency, latency, hops * large.nbytes / group.size / max(slow - quick, slow / 2)
