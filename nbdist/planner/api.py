"""`explain`, `autoplan` and `search`."""

import sys
from collections.abc import Mapping
from math import prod
from numbers import Integral
from typing import Any

import torch
from torch import nn

from nbdist import comm
from nbdist.plan import Plan, PlanError, Workers
from nbdist.planner.explanation import Explanation
from nbdist.planner.hardware import Hardware
from nbdist.planner.searching import Search, run
from nbdist.planner.study import Study
from nbdist.spmd.dry_run import Loss


def explain(
    model: nn.Module,
    plan: Plan | None,
    example: Any,
    optimizer: Any = None,
    ps: int = 0,
    *,
    workers: int | Workers | None = None,
    hardware: str | Hardware | None = None,
    loss: Loss | None = None,
) -> Explanation:
    """Complete ``plan``, and predict a step's traffic, memory and time. It needs no cluster.

    The model is not changed, and may be on the meta device.

    Args:
        example: One trainer's batch, as a tuple of args or a dict of kwargs.
        optimizer: The optimizer, or its class. Without one, its state is left out.
        ps: The number of servers.
        workers: The number of trainers. By default it is the size of the plan's mesh; a plan with
            no mesh takes the running cluster's number, or else 2.
        hardware: A `Hardware` or a preset's name, for the time. By default it is ``"cpu"`` for a
            model on the CPU, and ``"a100"`` for one on a GPU or on the meta device.
        loss: Maps the model's output to what backward starts from. By default that is the
            output's ``loss`` if it has one, and else all of it.

    Raises:
        PlanError: If `nbdist.distribute` would refuse the plan.
    """
    if workers is None:
        mesh = getattr(plan, "mesh", None)
        workers = prod(mesh.values()) if mesh else _running_trainers() or 2
    found = _workers(workers, ps)
    return Study.of(model, example, optimizer, found, loss).explain(plan, hardware=hardware)


def autoplan(
    model: nn.Module,
    example: Any,
    workers: int | Workers | None = None,
    ps: int = 0,
    memory: int | str | None = None,
    pins: Plan | Mapping[str, Any] | None = None,
    *,
    optimizer: Any = torch.optim.AdamW,
    hardware: str | Hardware | None = None,
    loss: Loss | None = None,
) -> Plan:
    """The plan with the shortest estimated step that fits in ``memory``. It needs no cluster.

    It may add ``recompute`` to fit, and never changes precision. `nbdist.search` takes the same
    arguments, and also shows the runners-up.

    Args:
        example: One trainer's batch, as a tuple of args or a dict of kwargs.
        workers: The number of trainers. By default it is the size of the mesh of ``pins``, or else
            the running cluster's number.
        ps: The number of servers.
        memory: The limit for each device's estimated peak, in bytes or such as ``"2GiB"``. By
            default it is the hardware's memory, and none on CPUs.
        pins: A plan whose mesh, entries and options are kept, or only its ``place``.
        optimizer: The optimizer, or its class.
        hardware: As for `nbdist.explain`.
        loss: As for `nbdist.explain`.

    Raises:
        PlanError: If nothing fits. It gives the least memory that would.
    """
    options = {"optimizer": optimizer, "hardware": hardware, "loss": loss}
    return search(model, example, workers, ps, memory, pins, **options).plan


def search(
    model: nn.Module,
    example: Any,
    workers: int | Workers | None = None,
    ps: int = 0,
    memory: int | str | None = None,
    pins: Plan | Mapping[str, Any] | None = None,
    *,
    optimizer: Any = torch.optim.AdamW,
    hardware: Any = None,
    loss: Any = None,
) -> Search:
    """`nbdist.autoplan`, with every plan that it weighed and why each one lost."""
    if not isinstance(pins, Plan | Mapping | None):
        raise PlanError(f"pins must be an nbdist.Plan or a dict like its place, not {pins!r}.")
    if workers is None:
        mesh = getattr(pins, "mesh", None)
        if (workers := prod(mesh.values()) if mesh else _running_trainers()) is None:
            raise ValueError("No cluster is running, so say how many trainers: workers=8.")
    found = _workers(workers, ps)
    return run(Study.of(model, example, optimizer, found, loss), found, memory, pins, hardware)


def _workers(trainers: Any, ps: Any) -> Workers:
    if isinstance(trainers, Workers):
        return trainers
    for name, count, least in ("workers", trainers, 1), ("ps", ps, 0):
        if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, not {count!r}.")
    return Workers.of(int(trainers), int(ps))


def _running_trainers() -> int | None:
    """On a worker, or in a notebook that has a cluster. Neither is started or imported for this."""
    if comm.started():
        return len(comm.world().workers.trainers)
    try:
        return len(sys.modules["nbdist.cluster"].current().trainers)
    except (KeyError, RuntimeError):
        return None
