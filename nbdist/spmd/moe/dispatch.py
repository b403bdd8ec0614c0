"""Sends tokens to the trainers of their experts by all-to-all, and brings the results back.

A token goes to a trainer once, however many of its experts are there, and that trainer returns
their weighted sum. Backward takes the same ways in reverse.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbdist import comm
from nbdist.plan.layout import chunk
from nbdist.spmd.moe.calls import ExpertCall
from nbdist.traffic import Label
from nbdist.traffic.links import RESULTS, ROUTING, TOKENS

INDEX_DTYPE = torch.int32
"""In which the experts of a token travel."""


class Load(NamedTuple):
    """How many of one trainer's tokens go to each member of its group, and to each expert."""

    members: list[int]
    experts: list[int]


class Routes:
    """Where this trainer's tokens go. The host waits once, for the sizes of the all-to-all."""

    def __init__(self, name: str, call: ExpertCall, members: int) -> None:
        size = call.forward.size
        self.choices = choices = call.choices()
        valid = choices.clamp(-1, size + 1)
        known = (valid >= 0) & (valid < size)
        owners = torch.where(known, valid // chunk(size, members, 0)[1], members)
        wanted = owners.new_zeros(len(owners), members + 1).scatter_(1, owners, 1)[:, :members]
        bins = valid.flatten() + 1
        chosen = bins.new_zeros(size + 3).scatter_add_(0, bins, torch.ones_like(bins))
        counts = torch.cat([wanted.sum(0), chosen]).tolist()
        below, *experts, _, above = counts[members:]
        if below or above:
            raise IndexError(
                f"{name} has {size} experts, but got an index outside 0 to {size - 1}. For a token "
                f"that is to skip them, give the index {size}."
            )
        self.load, self._wanted = Load(counts[:members], experts), wanted

    def order(self) -> Tensor:
        """The rows to send: those for the first member, then those for the next."""
        ranked = self._wanted.T.flatten().argsort(descending=True, stable=True)
        return ranked[: sum(self.load.members)] % max(len(self._wanted), 1)


class Tile(NamedTuple):
    """This trainer's experts of one parameter."""

    name: str
    param: Tensor
    value: Tensor
    reduce_dtype: torch.dtype


@dataclass(frozen=True)
class AllToAll:
    """One call's transfers. ``loads`` are those of the members of ``group``.

    ``replicas`` hold the same experts, and are in the same group of the model axes. ``meet`` waits
    for that group in backward, and is told whether the experts' own backward has run.
    """

    name: str
    group: comm.Group
    replicas: comm.Group
    loads: Sequence[Load]
    meet: Callable[[bool], None]

    def run(self, call: ExpertCall, routes: Routes, tiles: Sequence[Tile]) -> Tensor:
        """What the module would return for this trainer's tokens."""
        order, tokens = routes.order(), call.tokens.flatten(0, -2)
        sent = [tokens.index_select(0, order)]
        if call.weights is not None:
            sent.append(call.weights.flatten(0, -2).index_select(0, order))
        choices = routes.choices.index_select(0, order).to(INDEX_DTYPE)
        trained = [tile for tile in tiles if tile.value.requires_grad]
        labels = [(tile.name, tile.reduce_dtype) for tile in trained]
        link, choices, *arrived = _Dispatch.apply(
            self, labels, choices, *sent, *(tile.value for tile in trained)
        )
        values = {id(tile.param): tile.value for tile in tiles}
        values.update(zip((id(tile.param) for tile in trained), arrived[len(sent) :], strict=True))
        results = self._compute(call, values, choices, *arrived[: len(sent)])
        back = _Combine.apply(self, link, results)
        # This saves a tensor, so a checkpoint that stops early still repeats both transfers.
        total = back.new_zeros(len(tokens), back.shape[1]).index_add_(0, order, back)
        return total.view(*call.tokens.shape[:-1], back.shape[1])

    def start(self, rows: Tensor, suffix: str, phase: str, back: bool) -> tuple[Tensor, comm.Work]:
        """Launch one all-to-all: from tokens' trainers to experts', or ``back``."""
        me = self.group.rank
        sizes = self.loads[me].members, [load.members[me] for load in self.loads]
        out, into = sizes[::-1] if back else sizes
        received = rows.new_empty(sum(into), rows.shape[1])
        sends, recvs = (
            {member: piece for member, piece in enumerate(whole.split(counts)) if len(piece)}
            for whole, counts in ((rows.contiguous(), out), (received, into))
        )
        label = Label("activation", phase, ((self.name + suffix, 1),))
        return received, self.group.exchange(sends, recvs, label)

    def _compute(
        self,
        call: ExpertCall,
        tiles: Mapping[int, Tensor],
        choices: Tensor,
        rows: Tensor,
        weights: Tensor | None = None,
    ) -> Tensor:
        """For each row that has arrived, the weighted sum of those of its experts that are here."""
        first, stop = chunk(call.forward.size, self.group.size, self.group.rank)
        counts = [sum(load.experts[one] for load in self.loads) for one in range(first, stop)]
        if not len(rows):
            return call.no_results(rows.device, [tile.dtype for tile in tiles.values()])
        choices = choices.flatten()
        local = torch.where((choices >= first) & (choices < stop), choices - first, len(counts))
        experts, slots = (one[: sum(counts)] for one in local.sort(stable=True))
        origins = slots // call.top_k
        weights = None if weights is None else weights.flatten().index_select(0, slots)
        results = call.local(tiles, rows.index_select(0, origins), experts, weights, counts)
        return results.new_zeros(len(rows), results.shape[1]).index_add_(0, origins, results)


def _finished(started: Sequence[tuple[Tensor, comm.Work]]) -> list[Tensor]:
    for _, work in started:
        work.wait()
    return [tensor for tensor, _ in started]


class _Dispatch(torch.autograd.Function):
    """Sends the choices, the tokens and their weights if they have any.

    The tiles pass through, so that an expert with no tokens gets a gradient of zeros, and no tile's
    gradient is reduced before the tokens' have left. The first output ties `_Combine` to this.
    """

    @staticmethod
    def forward(
        ctx: Any, transfers: AllToAll, labels: Sequence[tuple[str, torch.dtype]], *tensors: Tensor
    ) -> Any:
        ctx.transfers, ctx.labels = transfers, labels
        sent = len(tensors) - len(labels)
        ctx.suffixes = (ROUTING, TOKENS, ROUTING)[:sent]
        pairs = zip(tensors, ctx.suffixes, strict=False)
        arrived = _finished([transfers.start(*pair, "forward", back=False) for pair in pairs])
        ctx.mark_non_differentiable(
            *(new for new, old in zip(arrived, tensors, strict=False) if not old.requires_grad)
        )
        link = torch.empty(0, device=tensors[0].device)
        return link, *arrived, *(tile.detach() for tile in tensors[sent:])

    @staticmethod
    def backward(ctx: Any, link: Tensor, *grads: Tensor) -> Any:
        transfers, sent = ctx.transfers, len(ctx.suffixes)
        transfers.meet(True)
        due = [at for at in range(sent) if ctx.needs_input_grad[2 + at]]
        started = [transfers.start(grads[at], ctx.suffixes[at], "backward", True) for at in due]
        returned = dict(zip(due, _finished(started), strict=True))
        pairs = zip(grads[sent:], ctx.labels, strict=True)
        tiles = [_summed(transfers.replicas, grad, *label) for grad, label in pairs]
        return None, None, *map(returned.get, range(sent)), *tiles


def _summed(replicas: comm.Group, grad: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    if replicas.size == 1 or not grad.numel():
        return grad
    total = grad.to(dtype, memory_format=torch.contiguous_format, copy=True)
    replicas.all_reduce(total, Label("gradient", "backward", ((name, total.nbytes),))).wait()
    return total.to(grad.dtype)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfers: AllToAll, link: Tensor, results: Tensor) -> Tensor:
        ctx.transfers = transfers
        return _finished([transfers.start(results, RESULTS, "forward", back=True)])[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"create_graph=True is not supported through {ctx.transfers.name}, which is split "
                "by expert. Run the forward and this backward inside job.gathered()."
            )
        ctx.transfers.meet(False)
        (arrived,) = _finished([ctx.transfers.start(grad, RESULTS, "backward", back=False)])
        return None, None, arrived
