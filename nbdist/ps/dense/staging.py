"""Send a parameter to its blocks, and fetch it from them, when a plan changes."""

import pickle
from collections.abc import Sequence

import torch
from torch import Tensor

from nbdist import comm, ps
from nbdist.plan import PlanError
from nbdist.ps import unit, wire
from nbdist.ps.dense.geo import LocalCopy
from nbdist.ps.dense.tensor import ServedTensor
from nbdist.ps.optimizers import Recipe
from nbdist.sharding import coordinator
from nbdist.sharding.store import Content
from nbdist.traffic import Label


def upload(
    served: ServedTensor,
    content: Content | None,
    recipe: Recipe | None,
    options: unit.Options | None,
) -> None:
    """*Together.* Have the blocks made from trainer0's ``content``, or refuse on all trainers."""
    name, failure = served.slot.name, None
    if content is not None:
        try:
            _create(served, content, recipe, options)
        except (ps.RemoteError, pickle.PicklingError, TypeError) as error:
            failure = f"{name} could not be placed with its optimizer. {error}"
    note = failure, content is not None and content.grad is not None
    failure, has_grad = coordinator.everyone().share_object(note, f"placing {name}")[0]
    if failure is not None:
        raise PlanError(failure)
    if has_grad:
        served.expect_grad()


def _create(
    served: ServedTensor, content: Content, recipe: Recipe | None, options: unit.Options | None
) -> None:
    replies = []
    for part, pieces in served.cut((content.value.detach(), content.grad, dict(content.state))):
        where = part.name, part.block.start, part.block.device.device
        sync = served.mode == "sync"
        replies.append(
            part.route.handle.call("create", part.key, where, sync, recipe, options, pieces)
        )
        for kind, piece in zip(("parameter", "gradient", "optimizer"), pieces, strict=True):
            part.record(kind, "move", wire.nbytes(piece), outgoing=True)
    for reply in replies:
        reply.result(f"placing {served.slot.name}")


def download(
    served: ServedTensor, holder: ServedTensor | LocalCopy, options: unit.Options | None
) -> Content | None:
    """*Together.* The whole parameter on trainer0."""
    first = comm.world().rank == 0
    if served.mode == "sync":
        grad = holder.read_grad("move") if first and holder.has_grad else None
    else:
        grad = _mean_grad(served, holder.read_grad("move") if holder.has_grad else None)
    if not first:
        return None
    value = served.fetch("pull", kind="parameter", phase="move").to(served.device, copy=True)
    state = unit.state_on(served.device, served.read_state("move"), options[0] if options else {})
    return Content(value, grad, state)


def _mean_grad(served: ServedTensor, own: Tensor | None) -> Tensor | None:
    """Outside sync mode, each trainer has a gradient of its own."""
    group, name = coordinator.everyone(), served.slot.name
    note = None if own is None else own.cpu() if own.is_sparse else "dense"
    notes: Sequence[Tensor | str | None] = group.share_object(note, f"moving {name}")
    if any(isinstance(one, str) for one in notes):
        total = torch.zeros(served.shape, dtype=served.slot.param.dtype, device=served.device)
        total = total if own is None else total.add_(own)
        group.all_reduce(total, Label("gradient", "move", ((name, total.nbytes),))).wait()
        return total.div_(group.size)
    mean = None
    for one in notes:
        if isinstance(one, Tensor):
            mean = unit.add(mean, one, 1 / group.size)
    return None if mean is None else mean.to(served.device)
