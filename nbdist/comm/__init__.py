"""How workers talk: private groups, the meter, and recovery after a failure.

Names load on first use, so that the notebook can judge wait states without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbdist.comm import memory as memory
    from nbdist.comm import meter as meter
    from nbdist.comm.channel import Work as Work
    from nbdist.comm.deadlock import WaitState as WaitState
    from nbdist.comm.deadlock import diagnose as diagnose
    from nbdist.comm.groups import Group as Group
    from nbdist.comm.groups import group as group
    from nbdist.comm.interrupts import Aborted as Aborted
    from nbdist.comm.interrupts import Mismatch as Mismatch
    from nbdist.comm.interrupts import abort as abort
    from nbdist.comm.interrupts import aborted as aborted
    from nbdist.comm.interrupts import check_aborted as check_aborted
    from nbdist.comm.interrupts import on_abort as on_abort
    from nbdist.comm.interrupts import shield as shield
    from nbdist.comm.lifecycle import begin_cell as begin_cell
    from nbdist.comm.lifecycle import on_recovery as on_recovery
    from nbdist.comm.lifecycle import recover as recover
    from nbdist.comm.lifecycle import start as start
    from nbdist.comm.lifecycle import stop as stop
    from nbdist.comm.membership import World as World
    from nbdist.comm.membership import started as started
    from nbdist.comm.membership import world as world
    from nbdist.comm.nccl import protect as protect
    from nbdist.comm.waits import wait_state as wait_state
    from nbdist.comm.waits import waiting as waiting
    from nbdist.traffic import Label as Label

_PUBLIC = {
    "comm.channel": ("Work",),
    "comm.deadlock": ("WaitState", "diagnose"),
    "comm.groups": ("Group", "group"),
    "comm.interrupts": (
        "Aborted", "Mismatch", "abort", "aborted", "check_aborted", "on_abort", "shield",
    ),
    "comm.lifecycle": ("begin_cell", "on_recovery", "recover", "start", "stop"),
    "comm.membership": ("World", "started", "world"),
    "comm.nccl": ("protect",),
    "comm.waits": ("wait_state", "waiting"),
    "traffic": ("Label",),
}  # fmt: skip
_HOME = {name: module for module, names in _PUBLIC.items() for name in names}


def __getattr__(name: str) -> Any:
    if name in ("boundary", "memory", "meter"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"nbdist.{_HOME[name]}"), name)
    return value
