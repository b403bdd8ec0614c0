"""Who this process is, and who the other workers are."""

import json
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from nbdist._torch.comm import FOREVER
from nbdist.runtime.environment import chosen
from nbdist.runtime.interrupts import check_aborted
from nbdist.runtime.worker_state import state

if TYPE_CHECKING:
    from nbdist.plan import Workers


@dataclass
class World:
    """This worker's view of the cluster. ``epoch`` goes up at each recovery."""

    name: str
    workers: "Workers"
    store: dist.Store
    device: torch.device
    private_dir: Path
    epoch: int
    address: str
    host: str
    secret: bytes
    gpus: tuple[int, ...] | None
    interactive: bool = True  # False in a script, which never recovers
    timeout: timedelta = FOREVER  # of a wait for other workers
    dead: frozenset[str] = frozenset()  # the workers that this epoch does without
    _cards: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)

    def __repr__(self) -> str:
        return f"World({self.name}, on {self.device}, epoch {self.epoch})"

    @cached_property
    def rank(self) -> int | None:
        """This trainer's rank; None on a server."""
        return int(self.name[7:]) if self.name.startswith("trainer") else None

    @cached_property
    def trainers(self) -> tuple[str, ...]:
        return tuple(f"trainer{rank}" for rank in range(len(self.workers.trainers)))

    @cached_property
    def devices(self) -> dict[str, str]:
        """Each worker's default device, in the notebook's numbering."""
        defaults = (*self.workers.trainers, *self.workers.servers)
        return dict(zip(self.workers.names, defaults, strict=True))

    @cached_property
    def nccl(self) -> bool:
        """Whether GPU tensors go through NCCL, which needs a GPU for each trainer."""
        if not dist.is_nccl_available():
            return False
        if not all(device.startswith("cuda") for device in self.workers.trainers):
            return False
        return not self.shares_gpus or chosen("NBDIST_SHARED_GPU_NCCL")

    @cached_property
    def shares_gpus(self) -> bool:
        return len(set(zip(self._hosts, self.workers.trainers, strict=True))) < len(self._hosts)

    def backend(self, on_gpu: bool) -> str:
        """What carries trainers' tensors: "nccl", "gloo" or "channel"."""
        if on_gpu and self.nccl:
            return "nccl"
        return "gloo" if self._gloo else "channel"

    @cached_property
    def _gloo(self) -> bool:
        return chosen("NBDIST_BACKEND") or len(set(self._hosts)) > 1

    @cached_property
    def _hosts(self) -> list[str]:
        # Trainers don't change hosts, so a replacement can go by what they announced at first.
        keys = [f"nbdist/0/card/{name}" for name in self.trainers]
        poll(lambda: self.store.check(keys), "Starting")
        return [json.loads(self.store.get(key))["host"] for key in keys]

    @property
    def living_trainers(self) -> tuple[str, ...]:
        return tuple(name for name in self.trainers if name not in self.dead)

    def check_alive(self, names: Collection[str]) -> None:
        """Raise, rather than wait for a worker that is known to be dead."""
        if dead := sorted(self.dead.intersection(names)):
            raise RuntimeError(
                f"This needs {', '.join(dead)}, which died. %dist_restart replaces the dead."
            )

    def same_host(self, name: str) -> bool:
        """Whether worker ``name`` runs on this host."""
        return name == self.name or self.card(name)["host"] == self.host

    def local_device(self, device: str) -> torch.device:
        """This process's name for a device given in the notebook's numbering."""
        parsed = torch.device(device)
        if parsed.type != "cuda":
            return parsed
        if parsed.index is None:
            return self.device if self.device.type == "cuda" else torch.device("cuda", 0)
        if self.gpus is None:
            return parsed
        if parsed.index not in self.gpus:
            raise ValueError(f"{self.name} can't see {device}; its GPUs are {list(self.gpus)}.")
        return torch.device("cuda", self.gpus.index(parsed.index))

    def device_name(self, device: torch.device) -> str:
        """The inverse of `local_device`."""
        if device.type == "cuda" and self.gpus is not None and device.index is not None:
            return f"cuda:{self.gpus[device.index]}"
        return str(device)

    def announce(self, **card: Any) -> None:
        """Tell the others how to reach this worker in the current epoch."""
        self._cards.clear()
        card.update(host=self.host, address=self.address)
        self.store.set(f"nbdist/{self.epoch}/card/{self.name}", json.dumps(card))

    def card(self, name: str) -> dict[str, Any]:
        """What worker ``name`` has announced; waits for it."""
        if name not in self._cards:
            if name not in self.devices:
                raise ValueError(f"There is no worker {name!r}, only {', '.join(self.devices)}.")
            self.check_alive([name])
            key = f"nbdist/{self.epoch}/card/{name}"
            poll(lambda: self.store.check([key]), f"Connecting to {name}")
            self._cards[name] = json.loads(self.store.get(key))
        return self._cards[name]


def poll(ready: Callable[[], object], what: str) -> None:
    """Wait until ``ready()``. Unlike a store's own wait, this can be interrupted and aborted."""
    pause = 0.0005
    while not ready():
        check_aborted(what)
        time.sleep(pause)
        pause = min(pause * 1.2, 0.02)


class _Membership:
    world: World | None = None


def world() -> World:
    """This worker's view of the cluster."""
    if (here := state(_Membership).world) is None:
        raise RuntimeError(
            "This process is not an nbdist worker. Run this in a %%distributed cell or with "
            "Cluster.run, or call nbdist.init() first in a script under torchrun."
        )
    return here


def started() -> bool:
    """Whether this process is a worker."""
    return state(_Membership).world is not None


def set_world(new: World | None) -> None:
    state(_Membership).world = new
