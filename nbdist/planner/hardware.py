"""The few numbers about a machine that the estimate of a step's time needs."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from nbdist.plan.errors import suggest

GIB = 1 << 30
_HOST_LATENCY = 60e-6
_HOST_COPY = 7.5e9
"""The bytes a second that one core copies, as into a server's shared memory."""


@dataclass(frozen=True)
class Hardware:
    """One trainer's device and its links. Rates are per second, and times in seconds.

    Attributes:
        flops: Of matrix products in float32.
        half_flops: The same in a 16-bit type.
        memory_bandwidth: Bytes that element-wise kernels read and write.
        op_time: The cost of launching one kernel from Python.
        bandwidth: Bytes that a trainer sends to a neighbour on its host.
        latency: Of one hop to such a neighbour.
        call_time: The cost of starting one collective.
        host_size: How many consecutive ranks share a host. None puts all on one.
        network_bandwidth: Bytes that a trainer or a server sends to another host.
        network_latency: Of one hop between hosts.
        overlap: From 0 to 1, how far launches, kernels and transfers hide behind each other.
        memory: The bytes of a device, which is `nbdist.autoplan`'s default limit.
        host_latency: Of one message between two processes of a host, as in a vote or a request to
            a server. These pass through sockets and not NCCL. None takes ``latency``.
        server_bandwidth: Bytes between a trainer's device and a server's CPU memory on one host,
            which pass over PCIe and not NVLink. None takes ``bandwidth``.
    """

    name: str
    flops: float
    half_flops: float
    memory_bandwidth: float
    op_time: float
    bandwidth: float
    latency: float
    call_time: float
    host_size: int | None = None
    network_bandwidth: float = 1.25e9
    network_latency: float = 50e-6
    overlap: float = 0.0
    memory: int | None = None
    host_latency: float | None = None
    server_bandwidth: float | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self)[1:]:
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            may_be_zero = field.name.endswith(("time", "latency", "overlap"))
            valid = isinstance(value, int | float) and 0 <= value < math.inf
            if not valid or not (value or may_be_zero):
                raise ValueError(f"{field.name} must be a positive number, not {value!r}.")
        if self.overlap > 1:
            raise ValueError(f"overlap must be between 0 and 1, not {self.overlap!r}.")

    @staticmethod
    def named(name: "str | Hardware") -> "Hardware":
        """A preset: ``"cpu"``, ``"t4"``, ``"v100"``, ``"a100"`` or ``"h100"``."""
        if isinstance(name, Hardware):
            return name
        if not isinstance(name, str) or name.lower() not in PRESETS:
            hint = suggest(str(name), PRESETS, "presets")
            raise ValueError(f"There is no hardware preset {name!r}. {hint}")
        return PRESETS[name.lower()]

    @staticmethod
    def measure(cluster: Any = None) -> "Hardware":
        """Time kernels and collectives on an idle cluster's trainers, which takes a second or two.

        With no ``cluster``, call it on every trainer, as in a script.
        """
        from nbdist.planner.calibration import calibrate

        return calibrate() if cluster is None else cluster.call(calibrate)["trainer0"]

    def message_time(self, near: bool) -> float:
        """The latency of a message between two processes, on one host or on two."""
        local = self.latency if self.host_latency is None else self.host_latency
        return local if near else max(local, self.network_latency)

    def replace(self, **changes: Any) -> "Hardware":
        """A copy with some numbers changed."""
        return dataclasses.replace(self, **changes)


def _gpu(
    name: str, tflops: tuple[float, float], memory: tuple[int, float], *links: float
) -> Hardware:
    """From the vendor's peak figures, of which real kernels and collectives reach only a part."""
    link, network, pcie = links
    return Hardware(
        name,
        flops=tflops[0] * 0.8e12,
        half_flops=tflops[1] * 0.65e12,
        memory_bandwidth=memory[1] * 0.8e9,
        op_time=8e-6,
        bandwidth=link * 0.75e9,
        latency=2e-6,
        call_time=30e-6,
        host_size=8,
        network_bandwidth=network * 0.85e9,
        network_latency=8e-6,
        overlap=0.9,
        memory=memory[0] * GIB,
        host_latency=_HOST_LATENCY,
        server_bandwidth=1 / (1 / (pcie * 0.75e9) + 1 / _HOST_COPY),
    )


PRESETS = {
    one.name: one
    for one in (
        Hardware("cpu", 8e10, 4e10, 1.5e10, 12e-6, 1.2e9, _HOST_LATENCY, 100e-6),
        # TFLOPS in float32 and 16 bits; GiB and GB/s of memory; GB/s each way to a peer, to another
        # host and over PCIe.
        _gpu("t4", (8.1, 65), (15, 320), 16, 1.25, 16),
        _gpu("v100", (15.7, 125), (32, 900), 150, 6.25, 16),
        _gpu("a100", (19.5, 312), (80, 2039), 300, 25, 32),
        _gpu("h100", (67, 989), (80, 3350), 450, 50, 64),
    )
}
