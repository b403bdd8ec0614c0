"""Joining the cluster, starting a new epoch after a failure, and leaving."""

import atexit
import ipaddress
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import torch
import torch.distributed as dist

from nbdist._torch import comm as private
from nbdist.comm import c10d, channel, communicator, groups, meter, nccl_abort, pending
from nbdist.compat import (
    default_group,
    frameworks,
    interposer,
    meta_history,
    optimizer_hooks,
    repair,
    user_groups,
)
from nbdist.runtime import environment, interrupts, membership, memory, state, waits
from nbdist.runtime.membership import World, world

if TYPE_CHECKING:
    from nbdist.plan import Workers

# A helper thread that returns from gloo while Python is exiting aborts the process.
_EXIT_SECONDS = 12


class _Lifecycle:
    def __init__(self) -> None:
        self.cleanups: list[Callable[[], object]] = []
        self.pid = 0  # of the process that has started


def start(
    name: str,
    workers: "Workers",
    store: dist.Store,
    device: torch.device | str,
    *,
    private_dir: Path | str | None = None,
    epoch: int = 0,
    address: str = "127.0.0.1",
    host: str | None = None,
    secret: bytes = b"",
    gpus: Sequence[int] | None = None,
    interactive: bool = True,
    timeout: timedelta = private.FOREVER,
) -> World:
    """Make this process the worker ``name``. Trainers also join the default process group.

    ``device`` is in this process's numbering, and ``gpus`` gives the notebook's number for each GPU
    that it sees, if the two differ. ``address`` is where the others reach it. Workers with the same
    ``host`` share memory and ``private_dir``; without that folder, a temporary one is made.
    Connections must prove that they know ``secret``, and something from ``store``.

    A worker that replaces a dead one passes an ``epoch`` that no other is in, and then calls
    `recover` with the others, for a later one. Scripts pass ``interactive=False``: they are
    metered, but never recover, and gloo and NCCL give up on a call after ``timeout``.
    """
    if membership.started():
        raise RuntimeError(f"This process is already the nbdist worker {world().name}.")
    environment.check()
    own = state(_Lifecycle)
    cleanups, own.pid = own.cleanups, os.getpid()
    if private_dir is None:
        private_dir = tempfile.mkdtemp(prefix="nbdist-")
        cleanups.append(lambda: shutil.rmtree(private_dir, ignore_errors=True))
    here = World(
        name, workers, store, torch.device(device), Path(private_dir), epoch, address,
        host or f"{socket.gethostname()}/{address}", secret, None if gpus is None else tuple(gpus),
        interactive, timeout,
    )  # fmt: skip
    membership.set_world(here)
    if here.device.type == "cuda":
        torch.cuda.set_device(here.device)
    _choose_interface(address)
    channel.begin_epoch()
    cleanups.append(interrupts.on_abort(communicator.abort_all))
    cleanups.append(waits.report_outstanding(pending.waits))
    if here.rank is not None:
        _configure_nccl(here)
        default_group.join(here)
        cleanups.extend([user_groups.forget_all, default_group.leave])
        cleanups.extend([*interposer.install(), *optimizer_hooks.install(), *repair.install()])
        cleanups.append(memory.memory_source(optimizer_hooks.memory, thread_safe=True))
        cleanups.extend([*default_group.patch(), *meta_history.install(), frameworks.install()])
        if interactive:
            cleanups.append(private.patch_group_creation(user_groups.create))
            cleanups.extend(private.patch_backend_access(user_groups.in_use))
        if epoch == 0:
            c10d.connect_everyone()
    atexit.register(stop)
    return here


def _choose_interface(address: str) -> None:
    """Have gloo and NCCL listen where this worker does."""
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                if ipaddress.ip_address(address).is_loopback or variable not in os.environ:
                    os.environ[variable] = interface


def _configure_nccl(here: World) -> None:
    if here.nccl and here.shares_gpus:  # NCCL refuses two ranks on one GPU of one host
        os.environ["NCCL_HOSTID"] = f"{here.host}/{here.name}"
    if here.interactive:
        # NCCL's watchdog and its monitor must not end the process: recovery handles failures.
        for switch in "ASYNC_ERROR_HANDLING", "RETHROW_CUDA_ERRORS", "ENABLE_MONITORING":
            os.environ[f"TORCH_NCCL_{switch}"] = "0"
        # Only then may one thread abort a communicator while another is in a call to it.
        os.environ.setdefault("TORCH_NCCL_USE_COMM_NONBLOCKING", "1")


def begin_cell() -> None:
    """Bring the default process group back, if an earlier cell destroyed it."""
    default_group.restore()
    optimizer_hooks.reset()
    meter.forget_agreeing()
    if not interrupts.aborted() and world().dead.isdisjoint(world().trainers):
        repair.begin_cell()


def recover(epoch: int, replaced: Collection[str] = (), dead: Collection[str] = ()) -> None:
    """Abandon everything in flight, and mend what that breaks. All workers call this, when idle.

    While a trainer is ``dead``, the living can reach the servers, and each other by the channel.
    Their process groups stay closed until it is replaced.
    """
    here = world()
    optimizer_hooks.reset()
    interrupts.abort()
    communicator.await_closed()
    vote = communicator.progress()
    pending.forget()
    waits.forget()
    here.epoch, here.dead = epoch, frozenset(dead)
    if missing := sorted(here.dead.intersection(here.trainers)):
        for one in communicator.every():
            one.close(f"{', '.join(missing)} died. %dist_restart mends the process groups.")
        communicator.close(communicator.every())
        communicator.await_closed()
    channel.begin_epoch()
    interrupts.resume()
    if here.rank is not None and not missing:
        default_group.restore()
        default_group.set_local_rank()
        everyone = groups.group(here.trainers, "recovery")
        votes, counts = zip(
            *everyone.share_object((vote, private.group_count()), "recovery"), strict=True
        )
        private.set_group_count(max(counts))
        private.forget_coalescing()
        communicator.rebuild(dict(zip(here.trainers, votes, strict=True)))
        c10d.connect_everyone()
        repair.repair()
    interrupts.recovered(frozenset(replaced))


def stop() -> None:
    """Leave the cluster, and free what `start` made."""
    own = state(_Lifecycle)
    if os.getpid() != own.pid:  # a forked child shares the parent's sockets
        return
    own.pid = 0
    if any(one.nccl for one in communicator.every()) and not interrupts.aborted():
        nccl_abort.gpu_drains(5)  # the peers still need this worker's part
    communicator.close(communicator.every(), patience=0.1)  # the others may stay much longer
    interrupts.abort(grace=0)
    communicator.await_closed(_EXIT_SECONDS)
    pending.forget()
    channel.stop()
    c10d.forget(_EXIT_SECONDS)
    groups.forget()
    while own.cleanups:
        own.cleanups.pop()()
    waits.forget()
    membership.set_world(None)
    interrupts.resume()
    atexit.unregister(stop)
