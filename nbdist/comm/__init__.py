"""How workers talk: private groups, the meter, and recovery after a failure.

Names load on first use, so that the notebook can judge wait states without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbdist.comm import meter as meter
    from nbdist.comm.backend import Work as Work
    from nbdist.comm.groups import Group as Group
    from nbdist.comm.groups import exchanges as exchanges
    from nbdist.comm.groups import group as group
    from nbdist.comm.nccl_abort import protect as protect
    from nbdist.compat.lifecycle import begin_cell as begin_cell
    from nbdist.compat.lifecycle import recover as recover
    from nbdist.compat.lifecycle import start as start
    from nbdist.compat.lifecycle import stop as stop
    from nbdist.runtime import boundary as boundary
    from nbdist.runtime import memory as memory
    from nbdist.runtime.deadlock import WaitState as WaitState
    from nbdist.runtime.deadlock import diagnose as diagnose
    from nbdist.runtime.interrupts import Aborted as Aborted
    from nbdist.runtime.interrupts import Mismatch as Mismatch
    from nbdist.runtime.interrupts import abort as abort
    from nbdist.runtime.interrupts import aborted as aborted
    from nbdist.runtime.interrupts import check_aborted as check_aborted
    from nbdist.runtime.interrupts import on_abort as on_abort
    from nbdist.runtime.interrupts import on_recovery as on_recovery
    from nbdist.runtime.interrupts import shield as shield
    from nbdist.runtime.membership import World as World
    from nbdist.runtime.membership import started as started
    from nbdist.runtime.membership import world as world
    from nbdist.runtime.waits import wait_state as wait_state
    from nbdist.runtime.waits import waiting as waiting
    from nbdist.traffic import Label as Label

_PUBLIC = {
    "comm.backend": ("Work",),
    "runtime.deadlock": ("WaitState", "diagnose"),
    "comm.groups": ("Group", "exchanges", "group"),
    "runtime.interrupts": (
        "Aborted", "Mismatch", "abort", "aborted", "check_aborted", "on_abort",
        "on_recovery", "shield",
    ),
    "compat.lifecycle": ("begin_cell", "recover", "start", "stop"),
    "runtime.membership": ("World", "started", "world"),
    "comm.nccl_abort": ("protect",),
    "runtime.waits": ("wait_state", "waiting"),
    "traffic": ("Label",),
}  # fmt: skip
_MODULES = {"boundary": "runtime", "memory": "runtime", "meter": "comm"}
_HOME = {name: module for module, names in _PUBLIC.items() for name in names}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        globals()[name] = module = import_module(f"nbdist.{_MODULES[name]}.{name}")
        return module
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"nbdist.{_HOME[name]}"), name)
    return value
