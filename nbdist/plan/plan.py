"""The plan: where each tensor lives, as immutable plain data."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NoReturn, TypeVar

from nbdist.plan import files, syntax
from nbdist.plan.devices import Device
from nbdist.plan.errors import PlanError, brief, literal, suggest
from nbdist.plan.stages import check_pipeline
from nbdist.plan.syntax import Pin

MODES = ("sync", "async", "geo")
BALANCES = ("bytes", "round_robin", "hash")

_Value = TypeVar("_Value")


class _Entries(dict[str, _Value]):
    """A dict that cannot be changed."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A plan is immutable. Make a new one with plan.pin() or plan.replace().")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Plan:
    """Where a model's tensors live and its submodules run.

    Only ``ps_mode``, ``param_dtype`` and ``reduce_dtype`` change the maths.

    Args:
        mesh: Named axes over the trainers, filled row-major. By default, all lie on ``"dp"``.
        data: The axis or axes that split the batch. By default ``"dp"``, if the mesh has it.
        place: Parameter names or globs, each with a spec such as ``("tp", None)``,
            ``"replicate"``, a device such as ``"ps0/cpu"``, or ``"ps"`` for blocks over all
            servers. ``"module:input"`` and ``"module:output"`` pin activations. The last match
            wins, and what is not pinned is inferred.
        run: Submodules, each with the device on which it lives and computes.
        ps_mode: How servers take updates: ``"sync"``, ``"async"`` or ``"geo"``.
        ps_staleness: In async mode, the bound on staleness, in steps. None sets no bound.
        geo_steps: In geo mode, the number of local steps between pushes.
        ps_balance: How ``"ps"`` deals out blocks: ``"bytes"``, ``"round_robin"`` or ``"hash"``.
        ps_min_block: The fewest elements that ``"ps"`` cuts into a block.
        param_dtype: The dtype of compute and of gathers, as a name or a ``torch.dtype``. Stored
            weights and optimizer state keep theirs. By default nothing is cast.
        reduce_dtype: The dtype of gradients as they travel. By default it is ``param_dtype``.
        recompute: Submodule names or globs. Backward computes their activations again.
        stages: The submodules at which stages 1, 2, … of a pipeline begin, in the order in which
            they run. The stages lie along the axis ``"pp"``, and each holds only its own tensors.
        microbatches: How many one pipeline's step has. Each trainer's batch is at least one.

    Raises:
        PlanError: If the plan could fit no model. The rest is checked when it is applied.
    """

    mesh: Mapping[str, int] | None
    data: str | tuple[str, ...] | None
    place: Mapping[str, Pin]
    run: Mapping[str, str]
    ps_mode: str
    ps_staleness: int | None
    geo_steps: int
    ps_balance: str
    ps_min_block: int
    param_dtype: str | None = None
    reduce_dtype: str | None = None
    recompute: tuple[str, ...] = ()
    stages: tuple[str, ...] = ()
    microbatches: int | None = None

    def __init__(
        self,
        mesh: Mapping[str, int] | Sequence[tuple[str, int]] | None = None,
        data: str | Sequence[str] | None = None,
        place: Mapping[str, Any] | Sequence[tuple[str, Any]] | None = None,
        run: Mapping[str, Any] | Sequence[tuple[str, Any]] | None = None,
        ps_mode: str = "sync",
        ps_staleness: int | None = None,
        geo_steps: int = 8,
        ps_balance: str = "bytes",
        ps_min_block: int = 8192,
        *,
        param_dtype: Any = None,
        reduce_dtype: Any = None,
        recompute: str | Sequence[str] | None = None,
        stages: str | Sequence[str] | None = None,
        microbatches: int | None = None,
    ) -> None:
        own = vars(self)
        own["mesh"] = None if mesh is None else _Entries(syntax.read_mesh(mesh))
        with syntax.blame("data"):
            axes = None if data is None else syntax.read_axes(data, self.axes)
            own["data"] = axes[0] if axes and isinstance(data, str) else axes
        own["place"] = _Entries({} if place is None else syntax.read_place(place, self.axes))
        own["run"] = _Entries({} if run is None else syntax.read_run(run))
        for name, word, choices in (
            ("ps_mode", ps_mode, MODES),
            ("ps_balance", ps_balance, BALANCES),
        ):
            with syntax.blame(name):
                own[name] = syntax.choice(word, choices)
        for name, count in ("geo_steps", geo_steps), ("ps_min_block", ps_min_block):
            with syntax.blame(name):
                own[name] = syntax.whole_number(count, 1)
        with syntax.blame("ps_staleness"):
            bound = None if ps_staleness is None else syntax.whole_number(ps_staleness, 0)
            if bound is not None and self.ps_mode != "async":
                raise PlanError(
                    'This bounds async mode only. Set ps_mode="async", or leave it out.'
                )
            own["ps_staleness"] = bound
        for name, dtype in ("param_dtype", param_dtype), ("reduce_dtype", reduce_dtype):
            with syntax.blame(name):
                own[name] = syntax.read_dtype(dtype)
        with syntax.blame("recompute"):
            own["recompute"] = syntax.read_names(recompute)
        with syntax.blame("stages"):
            own["stages"] = syntax.read_cuts(stages)
        with syntax.blame("microbatches"):
            number = None if microbatches is None else syntax.whole_number(microbatches, 1)
            if number is not None and not self.stages:
                raise PlanError("This divides a pipeline's step. Set stages=, or leave it out.")
            own["microbatches"] = number
        if self.stages:
            check_pipeline(self.stages, self.mesh or {}, self.data_axes, self.place)

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of the mesh's axes."""
        return ("dp",) if self.mesh is None else tuple(self.mesh)

    @property
    def data_axes(self) -> tuple[str, ...]:
        """The axes that split the batch, in the mesh's order."""
        named = ("dp",) if self.data is None else syntax.dim_axes(self.data)
        return tuple(axis for axis in self.axes if axis in named)

    def to_dict(self) -> dict[str, Any]:
        """The arguments that build this plan."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: dict(v) if isinstance(v, dict) else v for name, v in values.items()}

    def replace(self, **changes: Any) -> "Plan":
        """A copy with some arguments changed."""
        return self._of(self.to_dict() | changes)

    def pin(self, name: str, placement: Any) -> "Plan":
        """A copy with one more entry in ``place``. It comes last, so it wins."""
        return self.replace(place=[*self.place.items(), (name, placement)])

    def to_json(self) -> str:
        """The plan as JSON, with a format version. `from_json` reads it back."""
        return files.dumps(self.to_dict())

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        """Read what `to_json` wrote, or a person edited. A mistake gets its line or key."""
        return cls._of(files.loads(text))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan to a JSON file. A failed write leaves an earlier file whole."""
        files.write(path, self.to_json())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Read a JSON file, in UTF-8, UTF-16 or UTF-32."""
        try:
            return cls.from_json(files.read(path))
        except PlanError as error:
            raise PlanError(f"{os.fspath(path)}: {error}", error.field, error.key) from None

    def to_code(self) -> str:
        """Python source that builds this plan, with the defaults left out."""
        line = f"nbdist.{self!r}"
        if len(line) <= 88:
            return line
        lines = ["nbdist.Plan("]
        for name, value in self._stated().items():
            if name in ("place", "run") and len(value) > 1:
                entries = [f"        {literal(k)}: {literal(v)}," for k, v in value.items()]
                lines += [f"    {name}={{", *entries, "    },"]
            else:
                lines.append(f"    {name}={_source(value)},")
        return "\n".join([*lines, ")"])

    def __repr__(self) -> str:
        return f"Plan({', '.join(f'{k}={_source(v)}' for k, v in self._stated().items())})"

    def __eq__(self, other: object) -> bool:
        return self._meaning() == other._meaning() if isinstance(other, Plan) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._meaning())

    @classmethod
    def _of(cls, arguments: dict[str, Any]) -> "Plan":
        known = [field.name for field in fields(cls)]
        for name in arguments:
            if name not in known:
                raise PlanError(f"A plan has no {brief(name)}. {suggest(name, known, 'keys')}")
        return cls(**arguments)

    def _stated(self) -> dict[str, Any]:
        defaults = Plan().to_dict()
        return {name: value for name, value in self.to_dict().items() if value != defaults[name]}

    def _meaning(self) -> tuple[Any, ...]:
        """What equality compares: the order of entries counts, and a device's spelling does not."""
        spelled = self.to_dict() | {"data": self.data_axes}
        return tuple(
            tuple((k, _respell(v)) for k, v in value.items()) if isinstance(value, dict) else value
            for value in spelled.values()
        )


def _respell(pin: Any) -> Any:
    if syntax.names_devices(pin):
        return tuple(map(Device.parse, pin))
    return Device.parse(pin) if Device.matches(pin) else pin


def _source(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    return literal(value)
