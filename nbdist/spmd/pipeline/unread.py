"""Outputs that stay on their stage until they are read, such as the logits beside a loss."""

import pickle
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nbdist import comm
from nbdist._torch import tracing
from nbdist.plan import Mesh
from nbdist.sharding.parameter import name_of
from nbdist.spmd.graph import Meta
from nbdist.spmd.pipeline.mailbox import Mailbox
from nbdist.spmd.pipeline.schedule import OutputPiece, StageMessage
from nbdist.spmd.rounds import Share
from nbdist.spmd.transfers import MeshPosition

_METADATA = frozenset(
    """
    shape dtype device ndim layout is_cuda is_cpu is_meta is_sparse is_nested itemsize nbytes size
    dim numel stride is_floating_point is_complex element_size requires_grad grad_fn __len__
    """.split()  # noqa: SIM905
)
_OF_THE_OBJECT = frozenset({"__hash__", "register_hook", "retain_grad", "retains_grad", "grad"})

OutputId = tuple[int, int, int]
"""The owner's rank, its count of rounds, and the output's value."""


@dataclass(eq=False)
class _Claim:
    """What an owner keeps of an output. The stage lets go of the output once this is gone."""

    outputs: "UnreadOutputs"
    id: OutputId
    meta: Meta
    pieces: Sequence[OutputPiece]
    delivery: "_Delivery"
    value: Tensor | None = None

    @property
    def name(self) -> str:
        return self.pieces[0].parcel.name


@dataclass
class _Delivery:
    """The messages that bring an output home, and the tensors that this trainer has for them."""

    ranks: tuple[int, ...]
    device: torch.device
    messages: Sequence[StageMessage]
    tensors: Mapping[Hashable, Tensor | None]


class UnreadOutput(tracing.Storageless):
    """It is in the autograd graph as any output is, and gets its values when they are needed."""

    _nbdist_claim: _Claim
    _nbdist_read: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, own = name_of(func), bool(args) and isinstance(args[0], cls)
        if own and (
            name in _OF_THE_OBJECT or (name in _METADATA and "_nbdist_read" not in vars(args[0]))
        ):
            with tracing.unintercepted():
                return func(*args, **kwargs or {})
        args, kwargs = tracing.tree_map_only(cls, _read, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tracing.tree_map_only(cls, _value, (args, kwargs or {}))
        return func(*args, **kwargs)


def _value(output: UnreadOutput) -> Tensor:
    claim = output._nbdist_claim
    return claim.outputs.fetch(claim) if claim.value is None else claim.value


def _read(output: UnreadOutput) -> Tensor:
    if "_nbdist_read" not in vars(output):
        value = _value(output)
        with tracing.unintercepted(), torch.inference_mode(False), torch.enable_grad():
            output._nbdist_read = _Arrive.apply(output, [value]) if output.requires_grad else value
    return output._nbdist_read


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, value: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return grad, None


class UnreadOutputs:
    """One trainer's side, as an owner and as a stage. It outlives plans.

    ``request(*args, what)`` has every trainer call `serve` with those ``args``.
    """

    def __init__(self, request: Callable[..., object]) -> None:
        self._request = request
        self._rounds = 0
        self._latest: dict[int, int] = {}  # each owner's count of rounds
        self._claims: weakref.WeakValueDictionary[OutputId, _Claim] = weakref.WeakValueDictionary()
        self._held: dict[OutputId, _Delivery] = {}

    def sharing(self, share: Share) -> Share:
        """``share``, which also tells the stages what their owners have dropped."""

        def with_claims(ranks: Sequence[int], data: bytes, what: str) -> list[bytes]:
            self._rounds += 1
            own = pickle.dumps((self._rounds, list(self._claims), data))
            rounds, claims, messages = zip(*map(pickle.loads, share(ranks, own, what)), strict=True)
            self._latest = dict(zip(ranks, rounds, strict=True))
            wanted = {one for some in claims for one in some}
            for one in [one for one in self._held if one[0] in ranks and one not in wanted]:
                del self._held[one]
            return list(messages)

        return with_claims

    def hold(
        self,
        place: MeshPosition,
        owner: int,
        value: int,
        messages: Sequence[StageMessage],
        mailbox: Mailbox,
        device: torch.device,
    ) -> None:
        """Keep this trainer's pieces of an output of the latest round."""
        if own := [message for message in messages if message.sender == place.position]:
            tensors = {one.source: mailbox.get(one.source) for m in own for one in m.parcels}
            rank = place.ranks[owner]
            self._held[rank, self._latest[rank], value] = _Delivery(
                place.ranks, device, own, tensors
            )

    def stand_in(
        self,
        place: MeshPosition,
        value: int,
        meta: Meta,
        pieces: Sequence[OutputPiece],
        messages: Sequence[StageMessage],
        device: torch.device,
    ) -> UnreadOutput:
        """For this trainer's own output of the latest round."""
        output = tracing.without_storage(UnreadOutput, *meta[:3], device)
        key = place.ranks[place.position], self._rounds, value
        delivery = _Delivery(place.ranks, device, messages, {})
        output._nbdist_claim = self._claims[key] = _Claim(self, key, meta, pieces, delivery)
        return output

    def fetch(self, claim: _Claim) -> Tensor:
        if claim.id in self._claims:
            self._ask(claim, "forward")
        if claim.value is None:
            raise RuntimeError(
                f"{claim.name} was left on its stage by a forward pass that failed there, so it "
                "has no values. Run the forward again."
            )
        return claim.value

    def fetch_held(self) -> None:
        """Before the cell or the job ends: afterwards, the other trainers may not be there."""
        for claim in list(self._claims.values()):
            self._ask(claim, "other")

    def _ask(self, claim: _Claim, phase: str) -> None:
        self._request(claim.id, phase, what=f"reading {claim.name}, an output that is on its stage")

    def serve(self, output: OutputId, phase: str) -> None:
        """*Together.*"""
        claim, held = self._claims.get(output), self._held.get(output)
        delivery = held if claim is None else claim.delivery
        senders = [delivery.ranks[one.sender] for one in delivery.messages] if delivery else []
        everyone = comm.group(comm.world().trainers, "unread")
        told = everyone.share_object((senders, held is not None), "reading an output")
        if not all(told[sender][1] for sender in told[output[0]][0]):
            self._claims.pop(output, None)  # a stage was stopped after the owner had finished
            return
        if delivery is None:
            return
        rank = comm.world().rank
        assert rank is not None
        place = MeshPosition(Mesh(()), delivery.ranks, delivery.ranks.index(rank))
        with torch.inference_mode(False), torch.no_grad():
            mailbox = Mailbox(place, delivery.device)
            for key, tensor in held.tensors.items() if held else ():
                mailbox.put(key, tensor)
            for message in delivery.messages:
                mailbox.launch(message._replace(label=message.label._replace(phase=phase)))
            mailbox.finish()
            if claim is not None:
                whole = mailbox.assembled(claim.meta, claim.pieces)
                if whole.stride() != claim.meta.strides:
                    whole = whole.new_empty_strided(*claim.meta[:2]).copy_(whole)
                claim.value = whole
                del self._claims[output]

    def clear(self) -> None:
        """No owner will ask for what this stage holds."""
        self._held.clear()
