"""What a plan is resolved against, and what it resolves to."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple

from nbdist.plan.devices import Device, Workers
from nbdist.plan.layout import Layout
from nbdist.plan.mesh import Mesh
from nbdist.plan.plan import Plan
from nbdist.plan.syntax import DTYPES

_MICROBATCHES_PER_STAGE = 4
"""Equal stages then idle for under a fifth of a step."""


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
    block. It is not ``splittable`` if that optimizer looks at other tensors too. It is not
    ``castable`` if it has to compute in the dtype of its module's buffers, as batch norm's do.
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
    castable: bool = True

    def computed(self, plan: Plan) -> "ParamInfo":
        """As it is gathered and computed with."""
        return self._in(plan.param_dtype if self.castable else None)

    def reduced(self, plan: Plan) -> "ParamInfo":
        """As its gradient travels."""
        return self._in(plan.reduce_dtype or plan.param_dtype)

    def _in(self, dtype: str | None) -> "ParamInfo":
        if dtype is None or dtype == self.dtype or self.dtype not in DTYPES:
            return self
        return replace(self, dtype=dtype, itemsize=DTYPES[dtype])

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


class ForwardPolicy(NamedTuple):
    """How a plan changes the model's forward, wherever its tensors are."""

    param_dtype: str | None = None
    cast: frozenset[str] = frozenset()
    """The parameters that are stored in another dtype, and computed with in that one."""
    recompute: tuple[str, ...] = ()
    stages: tuple[str, ...] = ()


@dataclass(frozen=True)
class Resolved:
    """A plan's pins, checked and matched against one model and one cluster.

    ``pins`` holds, by canonical name, the pinned parameters, every table, and the parameters of
    modules in ``run``. ``activations`` is keyed like ``"blocks.0:output"``. ``keys`` gives the
    entry of ``plan.place`` that decided each pin; an activation whose entry is not its own name
    was matched by a glob, and is to be skipped if it has another rank. ``recompute`` names the
    outermost modules that ``plan.recompute`` matches, and ``cast`` the parameters that
    ``plan.param_dtype`` changes.

    ``stages`` names the modules at which stages 1, 2, … begin. ``stage_of`` gives the stages of the
    dense parameters by the order in which the model registers its modules, until a trace tells
    which stages read them. ``pins`` have no stages.

    ``experts`` has the modules whose pins split them by expert, each with its parameters. Only a
    job or the planner fills it in, since that takes the model.
    """

    plan: Plan
    mesh: Mesh
    pins: dict[str, Placement]
    activations: dict[str, Layout]
    run: dict[str, Device]
    keys: dict[str, str] = field(default_factory=dict)
    recompute: tuple[str, ...] = ()
    cast: frozenset[str] = frozenset()
    stages: tuple[str, ...] = ()
    stage_of: dict[str, tuple[int, ...]] = field(default_factory=dict)
    experts: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @cached_property
    def expert_params(self) -> frozenset[str]:
        return frozenset(name for params in self.experts.values() for name in params)

    @cached_property
    def taped(self) -> bool:
        """Whether the forward is recorded and split: for model axes that cut more than experts."""
        axes = {axis for axis in self.mesh.model if self.mesh.sizes[axis] > 1}
        if not self.experts:
            return bool(axes)
        others = [pin for name, pin in self.pins.items() if name not in self.expert_params]
        pins = *others, *self.activations.values()
        return any(isinstance(pin, Layout) and not axes.isdisjoint(pin.axes) for pin in pins)

    @property
    def untaped(self) -> frozenset[str]:
        """The modules that get each trainer's own rows, and whose ops are not recorded."""
        return frozenset([*self.run, *self.experts])

    def placement(self, param: ParamInfo) -> Placement:
        """Where a parameter is until the plan has been completed."""
        pin = self.pins.get(param.name) or Layout.replicated(len(param.shape))
        return pin.on(self.stage_of.get(param.name, ())) if isinstance(pin, Layout) else pin

    @property
    def microbatches(self) -> int:
        """How many one pipeline's step is to have: at least one for each trainer's batch."""
        default = _MICROBATCHES_PER_STAGE * self.mesh.stages if self.mesh.staged else 1
        return max(self.plan.microbatches or default, self.mesh.count(self.mesh.model))

    @property
    def policy(self) -> ForwardPolicy:
        return ForwardPolicy(self.plan.param_dtype, self.cast, self.recompute, self.stages)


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
