"""Joining the cluster, starting a new epoch after a failure, and leaving."""

import atexit
import ipaddress
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import torch
import torch.distributed as dist

from nbdist._torch import comm as private
from nbdist.comm import groups, nccl, pending
from nbdist.comm.wire import Listener
from nbdist.compat import default_group, interposer, optimizer_hooks, repair, user_groups
from nbdist.runtime import interrupts, membership, memory, waits
from nbdist.runtime.membership import World, world

if TYPE_CHECKING:
    from nbdist.plan import Workers

Recovery = Callable[[frozenset[str]], None]
_recoveries: list[Recovery] = []
_cleanups: list[Callable[[], object]] = []
_listener: Listener | None = None
_pid = 0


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
) -> World:
    """Make this process the worker ``name``. Trainers also join the default process group.

    ``device`` is in this process's numbering, and ``gpus`` gives the notebook's number for each GPU
    that it sees, if the two differ. ``address`` is where the others reach it. Workers with the same
    ``host`` share memory and ``private_dir``; without that folder, a temporary one is made.
    Connections must prove that they know ``secret``, and something from ``store``.

    A worker that replaces a dead one passes an ``epoch`` that no other is in, and then calls
    `recover` with the others, for a later one. Scripts pass ``interactive=False``: they are
    metered, but never recover.
    """
    global _listener, _pid
    if membership.started():
        raise RuntimeError(f"This process is already the nbdist worker {world().name}.")
    if private_dir is None:
        private_dir = tempfile.mkdtemp(prefix="nbdist-")
        _cleanups.append(lambda: shutil.rmtree(private_dir, ignore_errors=True))
    here = World(
        name, workers, store, torch.device(device), Path(private_dir), epoch, address,
        host or f"{socket.gethostname()}/{address}", secret, None if gpus is None else tuple(gpus),
    )  # fmt: skip
    membership.set_world(here)
    if here.device.type == "cuda":
        torch.cuda.set_device(here.device)
    _choose_interface(address)
    _listener, _pid = Listener(here), os.getpid()
    _listener.begin_epoch()
    groups.open_all(_listener)
    _cleanups.append(interrupts.on_abort(nccl.abort_all))
    _cleanups.append(interrupts.on_abort(user_groups.close_all))
    _cleanups.append(interrupts.subscribe(waits.outstanding, pending.waits))
    if here.rank is not None:
        default_group.join(here, interactive)
        _cleanups.extend([user_groups.forget_all, default_group.leave])
        _cleanups.extend(interposer.install(releasable=interactive))
        _cleanups.extend([*optimizer_hooks.install(interactive), *repair.install()])
        _cleanups.append(memory.memory_source(optimizer_hooks.memory))
        _cleanups.extend(default_group.patch())
        if interactive:
            _cleanups.append(private.patch_group_creation(user_groups.create))
            _cleanups.extend(private.patch_backend_access(user_groups.in_use))
    atexit.register(stop)
    return here


def _choose_interface(address: str) -> None:
    """Have gloo and NCCL listen where this worker does."""
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                if ipaddress.ip_address(address).is_loopback or variable not in os.environ:
                    os.environ[variable] = interface


def on_recovery(callback: Recovery) -> Callable[[], None]:
    """Have `recover` call ``callback`` with the replaced workers, once groups work again.

    Callbacks run in the order given. Returns a function that cancels this.
    """
    return interrupts.subscribe(_recoveries, callback)


def begin_cell() -> None:
    """Bring the default process group back, if an earlier cell destroyed it."""
    default_group.restore()
    optimizer_hooks.reset()
    if not interrupts.aborted():
        repair.begin_cell()


def recover(epoch: int, replaced: Collection[str] = ()) -> None:
    """Abandon everything in flight, and connect afresh. All workers call this, when idle."""
    here = world()
    assert _listener is not None
    optimizer_hooks.reset()
    interrupts.abort()
    groups.disconnect_all()
    user_groups.close_all()  # an earlier recovery may have been cut short
    user_groups.await_closed()
    pending.forget()
    waits.forget()
    here.epoch = epoch
    _listener.begin_epoch()
    interrupts.resume()
    if here.rank is not None:
        default_group.restore()
        default_group.set_local_rank()
        user_groups.reconnect_all()
        repair.repair()
    for callback in list(_recoveries):
        callback(frozenset(replaced))


def stop() -> None:
    """Leave the cluster, and free what `start` made."""
    global _listener
    if _listener is None or os.getpid() != _pid:  # a forked child shares the parent's sockets
        return
    pending.settle(seconds=5)
    user_groups.close_all(patience=0.1)  # the others may stay much longer
    interrupts.abort(grace=0)
    user_groups.await_closed()
    groups.disconnect_all(forget=True)
    _listener.close()
    _listener = None
    while _cleanups:
        _cleanups.pop()()
    pending.forget()
    waits.forget()
    membership.set_world(None)
    interrupts.resume()
    atexit.unregister(stop)
