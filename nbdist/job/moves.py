"""Put a plan in force as a transaction: stage the tensors that change, vote, and switch over.

Until the switch the old placements are untouched, so a failure at any point loses nothing. The
price is that a moving tensor is held in both places meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from nbdist.job.handler import SlotHandler
from nbdist.job.survey import Target
from nbdist.sharding import parameter
from nbdist.sharding.store import Slot, Store

if TYPE_CHECKING:
    from nbdist.job.job import Job


def quiesce(job: Job) -> None:
    """*Together.* Bring everything that is under way into the stores."""
    job.backward.forget_failed()
    job.unsharded.end_all()
    job.backward.catch_up()
    job.gradients.settle()
    if job.stepper:
        job.stepper.take_replaced_state()
    job.mesh_store.gatherer.clear()
    for store in job.stores:
        store.quiesce()


def move(
    job: Job,
    target: Target,
    slots: Sequence[Slot],
    then: Callable[[], None] = lambda: None,
    source: Store | None = None,
) -> None:
    """*Together.* Give ``slots`` their placements in ``target``. ``then`` is part of the switch.

    With a ``source``, such as a checkpoint, all of them take their content from there.
    """
    resolved = target.resolved
    stores = {slot: job.store_for(slot, target.placements[slot.name]) for slot in slots}
    moving = [
        slot
        for slot in slots
        if source
        or slot.placement != target.placements[slot.name]
        or not slot.store.keeps(slot, resolved)
    ]
    try:
        with torch.inference_mode(False), torch.no_grad():
            for slot in moving:
                holder, slot.store = slot.store, source or slot.store
                try:
                    stores[slot].stage(slot, target.placements[slot.name], resolved)
                finally:
                    slot.store = holder
    except BaseException:
        for store in job.stores:
            store.abandon()
        raise

    @torch.no_grad()
    def switch() -> None:
        job.forward.stop_executor()
        job.gradients.forget()
        for slot in moving:
            slot.store.release(slot)
            if job.optimizer:
                job.optimizer.state.pop(slot.param, None)
            slot.store, slot.placement = stores[slot], target.placements[slot.name]
            slot.store.adopt(slot)
            if job.is_intercepted(slot):
                parameter.free_storage(slot.param, SlotHandler(job, slot))
        for store in job.stores:
            store.slots = [slot for slot in job.slots if slot.store is store]
        job.intercepted = list(filter(job.is_intercepted, job.slots))
        job.target, job.version = target, job.version + 1
        for store in job.stores:
            store.arrange(resolved)
        if job.stepper:
            job.stepper.mark_held_state()
        then()

    job.agreement.commit(f"a change of plan for job {job.name!r}", switch)
