"""What one trainer's training step does, as plain data. It is the same under every plan."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nbdist.plan import ParamInfo


class Event(NamedTuple):
    """Code reads a parameter, autograd saves it or unpacks what it saved, or its gradient comes.

    ``ticket`` pairs an unpack with its save. ``at`` is its position among the step's events.
    """

    what: Literal["read", "save", "unpack", "grad"]
    name: str
    phase: str
    ticket: int = 0
    at: int = 0


class Lookup(NamedTuple):
    """One call of a sparse embedding or a dynamic table. ``ids`` are those that travel."""

    ids: tuple[int, ...]
    row_bytes: int
    id_bytes: int = 8
    distinct: bool = True


class KernelCounts(NamedTuple):
    """Kernels, their floating-point operations at full and half precision, and bytes touched."""

    ops: float = 0
    flops: float = 0
    half_flops: float = 0
    touched: float = 0


class Span(NamedTuple):
    """From a module's first call up to the next first call of any, and the backward of that.

    The bytes of activations are those held ``before`` and ``after`` it in forward, and the ``most``
    that are held during it in either pass.
    """

    module: str
    work: KernelCounts
    reads: tuple[str, ...]
    before: int
    after: int
    most: int


class RoutedCall(NamedTuple):
    """One call of a stack of experts: the bytes for each row, and what has a gradient."""

    phase: str
    experts: int
    rows: int
    top_k: int
    token_bytes: int
    weight_bytes: int
    result_bytes: int
    token_grads: bool
    weight_grads: bool
    expert_grads: bool

    @property
    def has_grads(self) -> bool:
        return self.token_grads or self.weight_grads or self.expert_grads


class ModuleCall(NamedTuple):
    """The bytes of a module's inputs and outputs in one call, and of their gradients."""

    inputs: int
    outputs: int
    input_grads: int
    output_grads: int


@dataclass(frozen=True)
class StepTrace:
    """``caveat`` says why this was not taken from the model as it is, if so."""

    events: tuple[Event, ...]
    trained: frozenset[str]
    """The parameters that get a gradient."""
    lookups: dict[str, list[Lookup]] = field(default_factory=dict)
    calls: dict[str, list[ModuleCall]] = field(default_factory=dict)
    work: KernelCounts = field(default_factory=KernelCounts)
    activations: int = 0
    """The most bytes that forward and backward hold at once, beside the parameters' own."""
    levels: tuple[int, ...] = ()
    """The same for the time up to each event, and after the last."""
    spans: tuple[Span, ...] = ()
    routed: dict[str, list[RoutedCall]] = field(default_factory=dict)
    caveat: str | None = None
    compiled: "StepTrace | None" = None
    """For a model with compiled modules, its step under a plan without model axes."""

    @classmethod
    def assumed(cls, params: Sequence[ParamInfo], why: str) -> "StepTrace":
        """A step that reads each parameter once, in order, and needs its matrices in backward."""
        names = [info.name for info in params if info.kind != "table"]
        saved = {info.name for info in params if len(info.shape) > 1 and info.kind == "dense"}
        trained = frozenset(info.name for info in params if info.requires_grad)
        events, backward = [], []
        for ticket, name in enumerate(names):
            events.append(Event("read", name, "forward"))
            if name in trained:
                backward.append(Event("grad", name, "backward"))
            if name in saved:
                events.append(Event("save", name, "forward", ticket=ticket))
                backward.append(Event("unpack", name, "backward", ticket=ticket))
        caveat = f"{why}, so each parameter is taken to be used once, and compute is left out."
        events = [event._replace(at=at) for at, event in enumerate(events + backward[::-1])]
        return cls(tuple(events), trained, caveat=caveat)
