"""What a plan is resolved against, and what it resolves to."""

from dataclasses import dataclass, field
from math import prod
from typing import Literal

from nbdist.plan.devices import Device, Workers
from nbdist.plan.layout import Layout
from nbdist.plan.mesh import Mesh
from nbdist.plan.plan import Plan


@dataclass(frozen=True)
class Block:
    """Rows ``start:stop`` of a tensor, held on ``device``.

    A 0-dim tensor is rows 0:1. A shard of a dynamic table has no fixed rows, and is 0:0.
    """

    device: Device
    start: int
    stop: int


@dataclass(frozen=True)
class Served:
    """A placement in blocks, which their holders update and serve to the trainers.

    ``module`` is set where the tensor belongs to a submodule that the plan runs on that device.
    """

    blocks: tuple[Block, ...]
    pin: str | tuple[str, ...]
    module: str | None = None

    @property
    def spec(self) -> str | tuple[str, ...]:
        """The form that users write, such as ``"ps"`` or ``"ps0/cpu"``."""
        return self.pin


Placement = Layout | Served


@dataclass(frozen=True)
class ParamInfo:
    """All that planning knows about a parameter.

    ``name`` is its first name in ``named_parameters()``, and ``aliases`` are all of them. It is not
    ``elementwise`` if its optimizer looks at more than one element: on servers it is then one
    block. It is not ``splittable`` if that optimizer looks at other tensors too.
    """

    name: str
    aliases: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str = "float32"
    itemsize: int = 4
    requires_grad: bool = True
    kind: Literal["dense", "sparse", "table"] = "dense"
    splittable: bool = True
    elementwise: bool = True

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.itemsize

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    def block_bytes(self, block: Block) -> int:
        return (block.stop - block.start) * prod(self.shape[1:]) * self.itemsize


@dataclass(frozen=True)
class Resolved:
    """A plan's pins, checked and matched against one model and one cluster.

    ``pins`` holds, by canonical name, the pinned parameters, every table, and the parameters of
    modules in ``run``. ``activations`` is keyed like ``"blocks.0:output"``. ``keys`` gives the
    entry of ``plan.place`` that decided each pin; an activation whose entry is not its own name
    was matched by a glob, and is to be skipped if it has another rank. ``recompute`` names the
    outermost modules that ``plan.recompute`` matches.
    """

    plan: Plan
    mesh: Mesh
    pins: dict[str, Placement]
    activations: dict[str, Layout]
    run: dict[str, Device]
    keys: dict[str, str] = field(default_factory=dict)
    recompute: tuple[str, ...] = ()


@dataclass(frozen=True)
class JobInfo:
    """A running job, as the notebook sees it. ``version`` counts the plans put in force."""

    name: str
    step: int
    plan: Plan
    version: int
    since_step: int
    params: tuple[ParamInfo, ...]
    modules: tuple[str, ...]
    workers: Workers
    placements: dict[str, Placement]
    why: dict[str, str]
    uid: str = ""
    """Tells this job from an earlier one of the same name."""
