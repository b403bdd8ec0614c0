"""Workers, and the devices on them."""

import re
from dataclasses import dataclass
from functools import cached_property

from nbdist.plan.errors import PlanError, brief, listing

_DEVICE = re.compile(
    r"(?:ps(?P<server>\d{1,9})|(?:trainer|rank:)(?P<rank>\d{1,9}))"
    r"(?:/(?:cpu|cuda:(?P<gpu>\d{1,9})))?",
    re.ASCII,
)


def tidy(text: str) -> str:
    """A keyword or device string in lower case, without spaces at its ends or around / and :."""
    for mark in "/:":
        text = mark.join(part.strip() for part in text.split(mark))
    return text.lower()


@dataclass(frozen=True, order=True)
class Device:
    """One device of one worker. ``cuda:N`` follows the notebook's numbering."""

    worker: str
    device: str = "cpu"

    @classmethod
    def parse(cls, text: "str | Device") -> "Device":
        """Read ``ps0/cuda:0``, ``ps0`` (its CPU), ``trainer1/cpu`` or ``rank:1/cpu``."""
        if isinstance(text, Device):
            return text
        match = _DEVICE.fullmatch(tidy(text)) if isinstance(text, str) else None
        if match is None:
            raise PlanError(
                f"{brief(text)} is not a device. Write a worker and one of its devices, "
                'such as "ps0/cpu", "ps0/cuda:0", "trainer1/cpu" or "rank:1/cpu".'
            )
        server, rank, gpu = match.group("server", "rank", "gpu")
        worker = f"ps{int(server)}" if server else f"trainer{int(rank)}"
        return cls(worker, f"cuda:{int(gpu)}" if gpu else "cpu")

    @staticmethod
    def matches(text: object) -> bool:
        """Whether `parse` would accept ``text``."""
        return isinstance(text, str) and _DEVICE.fullmatch(tidy(text)) is not None

    @property
    def is_server(self) -> bool:
        return self.worker.startswith("ps")

    @property
    def index(self) -> int:
        """The worker's number among its kind; for a trainer, its rank."""
        return int(self.worker.removeprefix("ps").removeprefix("trainer"))

    def __str__(self) -> str:
        return f"{self.worker}/{self.device}"


@dataclass(frozen=True)
class Workers:
    """A cluster's processes, each given by its default device, such as ``"cuda:1"``.

    ``gpus`` is how many GPUs a plan may name, or None where that is not known.
    """

    trainers: tuple[str, ...]
    servers: tuple[str, ...] = ()
    gpus: int | None = None

    @classmethod
    def of(cls, trainers: int, ps: int = 0) -> "Workers":
        """That many trainers and servers, all on the CPU."""
        return cls(("cpu",) * trainers, ("cpu",) * ps)

    @cached_property
    def trainer_devices(self) -> tuple[Device, ...]:
        return tuple(Device(f"trainer{i}", device) for i, device in enumerate(self.trainers))

    @cached_property
    def server_devices(self) -> tuple[Device, ...]:
        return tuple(Device(f"ps{i}", device) for i, device in enumerate(self.servers))

    @cached_property
    def devices(self) -> dict[str, Device]:
        """Each worker's default device, by its name; trainers come first."""
        return {device.worker: device for device in self.trainer_devices + self.server_devices}

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Every worker's name; trainers come first."""
        return tuple(self.devices)

    def find(self, text: "str | Device") -> Device:
        """Parse a device, and check that this cluster has it."""
        device = Device.parse(text)
        if device.worker not in self.devices:
            if device.is_server and not self.servers:
                remedy = f"Start the cluster with servers: %dist_init --ps {device.index + 1}."
            else:
                peers = self.server_devices if device.is_server else self.trainer_devices
                remedy = (
                    f'Did you mean "{peers[-1].worker}"? The workers are {listing(self.names)}.'
                )
            raise PlanError(f"There is no worker {device.worker}. {remedy}")
        gpu = device.device.partition(":")[2]
        if gpu and self.gpus is not None and int(gpu) >= self.gpus:
            seen = f"the last GPU is cuda:{self.gpus - 1}" if self.gpus else "no GPU is visible"
            raise PlanError(
                f'There is no {device}: {seen}. Write "{self.devices[device.worker]}" instead.'
            )
        return device
