"""Works out what a collective in code that never calls `distribute` carries, from who called it."""

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from nbdist._torch import comm as private
from nbdist.compat.calls import Call
from nbdist.runtime import state
from nbdist.traffic import Label
from nbdist.traffic.links import apportion

_DEPTH = 16


class Origin(NamedTuple):
    """``waiter`` says when C++ will wait for the call: at once, after backward, or on first use."""

    label: Label
    waiter: Literal["now", "backward", "use"] | None = None


@dataclass
class DdpReplica:
    """What is known about one `DistributedDataParallel`."""

    key: tuple[Any, ...]  # the same on all of its ranks
    active: bool = False  # in the current cell
    layout: object = None
    buckets: list[tuple[int, Label]] = field(default_factory=list)
    expected: deque[tuple[int, Label]] = field(default_factory=deque)


class Callers:
    def __init__(self) -> None:
        self.replicas: weakref.WeakKeyDictionary[Any, DdpReplica] = weakref.WeakKeyDictionary()
        self.updating = False  # a plain optimizer is in its step


def expect_buckets(ddp: Any) -> None:
    """A forward begins: the backward will reduce each of its buckets, in order."""
    replica = state(Callers).replicas.get(ddp)
    if replica is None:
        return
    replica.active = True
    if not torch.is_grad_enabled() or not ddp.require_backward_grad_sync:
        return
    if replica.layout != (layout := private.ddp_layout_version(ddp)):
        replica.layout = layout
        try:
            labels = [_bucket_label(ddp, bucket) for bucket in private.ddp_buckets(ddp)]
        except RuntimeError:  # sparse gradients, or no memory to ask
            labels = []
        replica.buckets = [(sum(size for _, size in one.tensors), one) for one in labels]  # type: ignore[misc]
    replica.expected = deque(replica.buckets)


def _bucket_label(ddp: Any, parameters: Sequence[torch.Tensor]) -> Label:
    names = {id(parameter): name for name, parameter in ddp.module.named_parameters()}
    tensors = tuple((names.get(id(one), "(DDP)"), one.nbytes) for one in parameters)
    return Label("gradient", "backward", tensors)


def origin(call: Call, caller: FrameType | None) -> Origin:
    """``caller`` is the innermost Python frame outside nbdist."""
    size, backward = call.size, private.in_backward()
    if backward and (caller is None or private.is_autograd_engine(caller)):
        return Origin(_from_reducer(call), "backward")
    phase = "backward" if backward else "update" if state(Callers).updating else "forward"
    kind, name, waiter = "other", "", None
    for depth in range(_DEPTH):
        if caller is None:
            break
        code = caller.f_code
        if (carried := private.fsdp_traffic(caller)) is not None:
            return Origin(_spread(carried, phase, private.fsdp_pieces(caller), size))
        if backward and "bucket" in code.co_varnames[: code.co_argcount]:
            bucket = caller.f_locals["bucket"]
            if isinstance(bucket, dist.GradBucket):
                return Origin(_from_hook(bucket, size), "backward")
        if depth == 0:
            if private.is_ddp_setup(caller):
                return Origin(Label("other", phase, (("(DDP state)", size),)), "now")
            if not private.is_c10d_function(caller):
                waiter = "use"
        if (carried := private.dtensor_traffic(caller)) is not None:
            name, kind = "(DTensor)", carried if kind == "other" else kind
        caller = caller.f_back
    if phase == "forward" and kind == "other":
        phase = "other"
    return Origin(Label(kind, phase, ((name, size),)), waiter)  # type: ignore[arg-type]


def _from_reducer(call: Call) -> Label:
    tensor, replicas = call.tensors[0], list(state(Callers).replicas.values())
    if call.op == "all_reduce" and tensor.dtype != torch.int32:  # not the map of used parameters
        for replica in replicas:
            if replica.expected and replica.expected[0][0] == call.size:
                replica.active = True
                return replica.expected.popleft()[1]
    unnamed = any(replica.active and not replica.buckets for replica in replicas)
    if unnamed and tensor.is_floating_point():
        return Label("gradient", "backward", (("(DDP)", call.size),))
    return Label("other", "backward", (("", call.size),))


def _from_hook(bucket: Any, size: int) -> Label:
    """A communication hook sends something of its own, such as a compressed bucket."""
    for replica in state(Callers).replicas.values():
        if bucket.index() < len(replica.buckets) and replica.active:
            total, label = replica.buckets[bucket.index()]
            if total == bucket.buffer().nbytes:
                return _spread("gradient", "backward", label.tensors, size)
    return Label("gradient", "backward", (("(DDP)", size),))


def _spread(kind: str, phase: str, pieces: Sequence[tuple[str, Any]], size: int) -> Label:
    sizes = apportion(size, [weight for _, weight in pieces])
    return Label(kind, phase, tuple(zip((name for name, _ in pieces), sizes, strict=True)))
