"""From ``torchrun``'s variables to nbdist's workers: who is what, on which device and host."""

import hmac
import json
import os
import secrets
import stat
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nbdist import comm
from nbdist.plan import Workers
from nbdist.runtime import network


@dataclass(frozen=True)
class Seat:
    """One process's place in the launch. The last ``servers`` ranks serve."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    servers: int

    @classmethod
    def read(cls, env: Mapping[str, str], servers: int) -> "Seat":
        if isinstance(servers, bool) or not isinstance(servers, int) or servers < 0:
            raise ValueError(f"ps is the number of servers, from 0 up; not {servers!r}.")
        rank, size = int(env.get("RANK", 0)), int(env.get("WORLD_SIZE", 1))
        if size <= servers:
            raise ValueError(
                f"nbdist.init(ps={servers}) makes the last {servers} process(es) servers, which "
                f"leaves no trainer among {size}. Start one for each trainer and server: "
                f"torchrun --standalone --nproc-per-node {servers + 2} script.py"
            )
        if size > 1 and not {"LOCAL_RANK", "LOCAL_WORLD_SIZE"} <= env.keys():
            raise ValueError(
                "WORLD_SIZE is set, but LOCAL_RANK or LOCAL_WORLD_SIZE is not. Start the script "
                "with torchrun, or set them as it does."
            )
        local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        return cls(rank, size, *local, servers)

    @property
    def trainers(self) -> int:
        return self.size - self.servers

    @property
    def serves(self) -> bool:
        return self.rank >= self.trainers

    @property
    def name(self) -> str:
        return f"ps{self.rank - self.trainers}" if self.serves else f"trainer{self.rank}"

    @property
    def leader(self) -> int:
        """The first rank on this host."""
        return self.rank - self.local_rank

    @property
    def local_trainers(self) -> int:
        return max(0, min(self.local_size, self.trainers - self.leader))

    def device(
        self, device: str | None, gpus: Sequence[int], ps_gpus: Sequence[int], count: int
    ) -> str:
        """This process's device, on a host with ``count`` GPUs."""
        if device not in (None, "cpu", "cuda"):
            raise ValueError(f'device is "cpu" or "cuda", not {device!r}. Choose GPUs with gpus=.')
        if device == "cpu" and gpus:
            raise ValueError('device="cpu" and gpus= contradict each other. Leave one of them out.')
        if self.serves:
            chosen, position = ps_gpus, self.local_rank - self.local_trainers
        elif device == "cpu":
            return "cpu"
        elif device == "cuda" and not count:
            raise ValueError(f'device="cuda" needs a GPU, but {self.name} sees none.')
        else:
            free = [gpu for gpu in range(count) if gpu not in ps_gpus]
            chosen, position = gpus or free or range(count), self.local_rank
        if missing := [gpu for gpu in chosen if gpu not in range(count)]:
            raise ValueError(f"There is no GPU {missing[0]!r}: {self.name} sees {count} GPU(s).")
        return f"cuda:{chosen[position % len(chosen)]}" if chosen else "cpu"


def join(seat: Seat, device: str, timeout: float) -> "comm.World":
    """Meet the other processes, and become a worker."""
    store = _open_store(seat)
    one_host = seat.local_size == seat.size
    card: dict[str, Any] = {
        "servers": seat.servers,
        "device": device,
        "gpus": torch.cuda.device_count(),
        "address": "127.0.0.1" if one_host else network.own_address(os.environ["MASTER_ADDR"]),
        "nonce": secrets.token_hex(16),
    }
    if not one_host:
        secret = network.read_secret(create=True)
        card["proof"] = network.derive(secret, f"proof {card['nonce']}").hex()
    if seat.local_rank == 0:
        card["folder"] = tempfile.mkdtemp(prefix="nbdist-")
        if one_host:  # the store listens on every interface, so the secret can't go there
            Path(card["folder"], "secret").write_bytes(secrets.token_bytes(32))
    store.set(f"script/card/{seat.rank}", json.dumps(card))
    cards = [json.loads(store.get(f"script/card/{rank}")) for rank in range(seat.size)]
    folder = _private(cards[seat.leader]["folder"])
    for rank, other in enumerate(cards):
        if other["servers"] != seat.servers:
            raise ValueError(
                f"nbdist.init got ps={seat.servers} on rank {seat.rank}, but "
                f"ps={other['servers']} on rank {rank}. Pass the same everywhere."
            )
    if one_host:
        secret = (folder / "secret").read_bytes()
    else:
        _compare_secrets(secret, cards, seat.rank)
    address = card["address"]
    remote = [other["address"] for other in cards if not network.is_loopback(other["address"])]
    if remote and network.is_loopback(address):  # many hosts resolve their own name to loopback
        address = network.own_address(remote[0])
    devices = tuple(other["device"] for other in cards)
    gpus = max(other["gpus"] for other in cards)
    _hide_servers(seat)
    return comm.start(
        seat.name, Workers(devices[: seat.trainers], devices[seat.trainers :], gpus), store, device,
        private_dir=folder, address=address, host=f"host of rank {seat.leader}",
        secret=network.derive(secret, f"script {cards[0]['nonce']}"), interactive=False,
        timeout=timedelta(seconds=timeout),
    )  # fmt: skip


def _open_store(seat: Seat) -> dist.Store:
    if seat.size == 1:
        return dist.HashStore()
    store, _, _ = next(dist.rendezvous("env://"))
    # torchrun keeps its store when it starts the processes again.
    return dist.PrefixStore(f"nbdist-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _private(path: str) -> Path:
    """Anybody can write to the store, so check a folder that it names."""
    folder = Path(path)
    found = folder.lstat()
    ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()
    if not ours or found.st_mode & 0o077 or not folder.name.startswith("nbdist-"):
        raise PermissionError(f"{folder} is not a private folder that nbdist has made.")
    return folder


def _compare_secrets(secret: bytes, cards: list[dict[str, Any]], me: int) -> None:
    for rank, card in enumerate(cards):
        expected = network.derive(secret, f"proof {card['nonce']}").hex()
        if not hmac.compare_digest(expected, card.get("proof", "")):
            raise PermissionError(
                f"Rank {rank} has a different secret from rank {me}. {network.SHARING}"
            )


def _hide_servers(seat: Seat) -> None:
    """Libraries that read these variables must count the trainers alone."""
    if seat.serves:
        for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            os.environ.pop(variable, None)
    else:
        os.environ.update(RANK=str(seat.rank), WORLD_SIZE=str(seat.trainers))
        os.environ.update(LOCAL_RANK=str(seat.local_rank))
        os.environ.update(LOCAL_WORLD_SIZE=str(seat.local_trainers))
