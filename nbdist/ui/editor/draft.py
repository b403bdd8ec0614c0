"""A plan that is being edited, and so may not be valid."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

from nbdist.plan import Device, ParamInfo, Plan, PlanError
from nbdist.plan.resolution import matching, misfit
from nbdist.plan.syntax import dim_axes, names_devices, split_edge

Names = Mapping[str, ParamInfo]
"""Each name that a parameter answers to."""

_AXIS_NAMES = ("tp", "dp", "fsdp")


@dataclass(frozen=True)
class PlanDraft:
    """`Plan`'s arguments, unchecked. Each edit returns a new draft."""

    arguments: dict[str, Any]

    @classmethod
    def of(cls, plan: Plan) -> "PlanDraft":
        return cls(plan.to_dict())

    @cached_property
    def plan(self) -> Plan:
        """Raises `PlanError` if the arguments make no plan."""
        return Plan().replace(**self.arguments)

    def differs(self, plan: Plan) -> bool:
        try:
            return self.plan != plan
        except PlanError:
            return True

    @property
    def place(self) -> dict[str, Any]:
        return self.arguments["place"]

    def set(self, **changes: Any) -> "PlanDraft":
        if changes.get("ps_mode", "async") != "async":
            changes.setdefault("ps_staleness", None)
        return PlanDraft(self.arguments | changes)

    def entry(self, field: str, key: str, value: Any) -> "PlanDraft":
        """Put an entry last in ``place`` or ``run``, or remove it if ``value`` is None."""
        kept = {k: v for k, v in self.arguments[field].items() if k != key}
        return self.set(**{field: kept if value is None else kept | {key: _frozen(value)}})

    def pinned(self, entries: Mapping[str, Any], names: Names) -> "PlanDraft":
        """Add pins, and drop the earlier entries that would then decide nothing."""
        entries = {key: _frozen(pin) for key, pin in entries.items()}
        taken = {name for key, pin in entries.items() for name in covered(key, pin, names)}
        kept = {
            key: pin
            for key, pin in self.place.items()
            if key not in entries and not ((own := covered(key, pin, names)) and own <= taken)
        }
        return self.set(place=kept | entries)

    def unpinned(self, freed: Collection[str], names: Names) -> "PlanDraft":
        """Leave parameters to be inferred. A glob that also pins others is spelled out for them."""
        winners, freed = self.winners(names), set(freed)
        place: dict[str, Any] = {}
        for key, pin in self.place.items():
            if covered(key, pin, names) & freed:
                place |= {n: pin for n, won in winners.items() if won == key and n not in freed}
            else:
                place[key] = pin
        return self.set(place=place)

    def winners(self, names: Names) -> dict[str, str]:
        """The entry that decides each pinned parameter."""
        return {n: key for key, pin in self.place.items() for n in sorted(covered(key, pin, names))}

    def rebased(self, old: Plan, new: Plan) -> "PlanDraft":
        """The edits that were made to ``old``, made to ``new`` instead."""
        before, merged = old.to_dict(), new.to_dict()
        for field, mine in self.arguments.items():
            if field in ("place", "run"):
                edited = {k: v for k, v in mine.items() if before[field].get(k) != v}
                gone = edited.keys() | (before[field].keys() - mine.keys())
                merged[field] = {k: v for k, v in merged[field].items() if k not in gone} | edited
            elif mine != before[field]:
                merged[field] = mine
        return PlanDraft(merged)

    def mesh(self, trainers: int) -> dict[str, Any]:
        return dict(self.arguments["mesh"] or {"dp": trainers})

    def data(self, trainers: int) -> tuple[str, ...]:
        named = self.arguments["data"]
        named = ("dp",) if named is None else dim_axes(named)
        return tuple(axis for axis in self.mesh(trainers) if axis in named)

    def with_mesh(self, mesh: Mapping[str, Any], data: Sequence[str]) -> "PlanDraft":
        usual = tuple(data) == tuple(axis for axis in mesh if axis == "dp")
        return self.set(mesh=dict(mesh), data=None if usual else tuple(data))

    def resized(self, axis: str, size: Any, trainers: int, refit: bool) -> "PlanDraft":
        """With ``refit``, another axis makes up the difference, if one can."""
        mesh = self.mesh(trainers) | {axis: size}
        others = [other for other in mesh if other != axis] if refit else []
        return self.with_mesh(_refitted(mesh, others, trainers), self.data(trainers))

    def with_axis(self, trainers: int) -> "PlanDraft":
        mesh, data = self.mesh(trainers), self.data(trainers)
        axis = next(a for a in (*_AXIS_NAMES, f"axis{len(mesh)}", "_".join(mesh)) if a not in mesh)
        grown = _refitted(mesh | {axis: 2}, list(mesh), trainers)
        if _size(grown) != trainers:
            grown = mesh | {axis: 1}
        return self.with_mesh(grown, data if axis == "tp" or "dp" not in axis else (*data, axis))

    def renamed(self, axis: str, new: str | None, trainers: int) -> "PlanDraft":
        """Rename an axis, in the pins too. If ``new`` is None, remove it."""
        mesh = self.mesh(trainers)
        if new != axis and new in mesh:
            raise PlanError(f"The mesh already has an axis {new}.", "mesh", axis)

        def rename(axes: Collection[str]) -> tuple[str, ...]:
            return tuple(b for a in axes if (b := new if a == axis else a) is not None)

        def respell(pin: Any) -> Any:
            if not isinstance(pin, tuple) or names_devices(pin):
                return pin
            dims = [rename(dim_axes(entry)) for entry in pin]
            spec = tuple(dim[0] if len(dim) == 1 else dim or None for dim in dims)
            return spec if any(spec) or not any(pin) else None

        sizes = {name: size for old, size in mesh.items() for name in rename([old])}
        place = {k: pin for k, old in self.place.items() if (pin := respell(old)) is not None}
        sizes = _refitted(sizes, list(sizes), trainers) if new is None else sizes
        return self.with_mesh(sizes, rename(self.data(trainers))).set(place=place)


def covered(key: str, pin: Any, names: Names) -> set[str]:
    """The parameters, by their first names, that an entry of ``place`` pins."""
    if key in names:
        return {names[key].name}
    if split_edge(key)[1] or not isinstance(pin, str | tuple):
        return set()
    return {names[name].name for name in matching(key, names) if not misfit(names[name], pin)}


def _frozen(pin: Any) -> Any:
    if isinstance(pin, Device):
        return str(pin)
    return tuple(map(_frozen, pin)) if isinstance(pin, list | tuple) else pin


def _size(mesh: Mapping[str, Any]) -> int:
    return prod(size if isinstance(size, int) and size > 0 else 0 for size in mesh.values())


def _refitted(mesh: dict[str, Any], flexible: Sequence[str], trainers: int) -> dict[str, Any]:
    for axis in flexible:
        rest = _size(mesh | {axis: 1})
        if rest and trainers % rest == 0:
            return mesh | {axis: trainers // rest}
    return mesh
