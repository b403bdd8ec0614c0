"""Give a model built on the ``meta`` device its values, and place them batch by batch.

So no trainer holds more than its shards and one batch. `first_values` computes the values.
"""

from collections.abc import Collection

import torch
from torch import nn

from nbdist import comm
from nbdist._torch import autograd
from nbdist.job.first_values import FirstValues
from nbdist.job.moves import Mover
from nbdist.job.survey import Target
from nbdist.ps.optimizers import fresh_state
from nbdist.sharding import parameter
from nbdist.sharding.state import JobState


def is_meta(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def prepare(model: nn.Module, loaded: Collection[str] = ()) -> FirstValues | None:
    """Raise, before anything changes, if some meta tensor has nothing to initialise it.

    ``loaded`` names the tensors that will be read from a file. None if the model is not on meta.
    """
    return FirstValues(model, loaded) if is_meta(model) else None


@torch.no_grad()
def materialise(state: JobState, mover: Mover, target: Target, values: FirstValues) -> None:
    """*Together.* Afterwards the slots that were on meta have their placements.

    Those that are to be loaded are left as placeholders with no placement, for a move from their
    source. Buffers that are to be loaded are left as zeros.
    """
    device = comm.world().device
    slots = {id(slot.param): slot for slot in state.slots}
    for slot in (slot for slot in state.slots if slot.param.is_meta):
        one = torch.empty(0, dtype=slot.param.dtype, device=device)
        autograd.leave_meta(slot.param, parameter.placeholder(one, slot.param.shape))
    for tensor in values.tensors:
        if tensor.meta and tensor.loaded and id(tensor.original) not in slots:
            tensor.put(torch.zeros_like(tensor.original, device=device))
    for batch in values.batches(device):
        moving = []
        while batch:
            tensor, value = batch.popitem()
            if id(tensor.original) not in slots:
                tensor.put(value)
                continue
            slot = slots[id(tensor.original)]
            slot.param.data = value
            if (optimizer := state.optimizer_of(slot)) and optimizer.state.get(slot.param):
                optimizer.state[slot.param] = fresh_state(optimizer, slot.param, value)
            moving.append(slot)
        del value
        mover.quiesce()
        mover.move(target, moving[::-1])
