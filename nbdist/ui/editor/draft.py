"""A plan that is being edited, and so may not be valid."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

from nbdist.plan import PP, Device, ParamInfo, Plan, PlanError, Workers, resolve
from nbdist.plan.resolution import matching, misfit
from nbdist.plan.syntax import dim_axes, names_devices, split_edge

Names = Mapping[str, ParamInfo]
"""Each name that a parameter answers to."""

OPTIONS = tuple(name for name in Plan().to_dict() if name not in ("mesh", "data", "place", "run"))

_AXIS_NAMES = ("tp", "dp", "fsdp")


@dataclass(frozen=True)
class PlanDraft:
    """`Plan`'s arguments, unchecked. Each edit returns a new draft.

    It remembers the entries that a preset or Suggest has ``proposed``, and those that are the
    user's ``own``. Entries that came from code or a file are in neither.
    """

    arguments: dict[str, Any]
    proposed: frozenset[str] = frozenset()
    own: frozenset[str] = frozenset()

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
        if not changes.get("stages", True):
            changes.setdefault("microbatches", None)
        return self.but(self.arguments | changes)

    def but(self, arguments: dict[str, Any]) -> "PlanDraft":
        """Another draft, which remembers who wrote which entries."""
        return replace(self, arguments=arguments)

    def proposing(self, new: "PlanDraft", kept: Plan | None = None) -> "PlanDraft":
        """``new``, whose entries are the editor's, other than the user's and those ``kept``."""
        users = self.own & self._marks() | (PlanDraft.of(kept)._marks() if kept else set())
        written = new._marks() - users - _marks(dict.fromkeys(self.arguments["recompute"]))
        return PlanDraft(new.arguments, self.proposed | written, self.own - written)

    def crediting(self, new: Plan, old: "PlanDraft") -> "PlanDraft":
        """What code or a file adds to ``old`` is the user's, even if it was once proposed too."""
        return replace(self, proposed=self.proposed - (PlanDraft.of(new)._marks() - old._marks()))

    def without_proposed(self) -> "PlanDraft":
        place = {k: pin for k, pin in self.place.items() if _mark(k, pin) not in self.proposed}
        recompute = [k for k in self.arguments["recompute"] if _mark(k) not in self.proposed]
        return self.set(place=place, recompute=tuple(recompute))

    @property
    def has_proposed_stages(self) -> bool:
        return not self.proposed.isdisjoint(_stage_marks(self.arguments["stages"]))

    def is_own(self, key: str) -> bool:
        return _mark(key, self.place.get(key)) in self.own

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
        return self.set(place=kept | entries)._owning(_marks(entries))

    def recomputing(self, keys: Sequence[str], on: bool, modules: Sequence[str]) -> "PlanDraft":
        """Add or remove modules in ``recompute``. A glob that also names others is spelled out."""

        named = set(recomputed(keys, modules))
        kept: list[str] = []
        for key in self.arguments["recompute"]:
            if key not in keys:
                own = recomputed([key], modules)
                changes = named.issuperset(own or [key]) if on else not named.isdisjoint(own)
                kept += [name for name in own if name not in named] if changes else [key]
        added = keys if on else ()
        return self.set(recompute=(*kept, *added))._owning(_marks(dict.fromkeys(added)))

    def unpinned(self, freed: Collection[str], names: Names) -> "PlanDraft":
        """Leave parameters to be inferred. A glob that also pins others is spelled out for them."""
        winners, freed = self.winners(names), set(freed)
        place: dict[str, Any] = {}
        proposed = set(self.proposed)
        for key, pin in self.place.items():
            if covered(key, pin, names) & freed:
                rest = {n: pin for n, won in winners.items() if won == key and n not in freed}
                place |= rest
                proposed |= _marks(rest) if _mark(key, pin) in self.proposed else set()
            else:
                place[key] = pin
        return replace(self.set(place=place), proposed=frozenset(proposed))

    def winners(self, names: Names) -> dict[str, str]:
        """The entry that decides each pinned parameter."""
        return {n: key for key, pin in self.place.items() for n in sorted(covered(key, pin, names))}

    def rebased(self, old: Plan, new: Plan) -> "PlanDraft":
        """The edits that were made to ``old``, made to ``new`` instead."""
        before, merged = old.to_dict(), new.to_dict()
        for field, mine in self.arguments.items():
            if field in ("place", "run"):
                edited = {k: v for k, v in mine.items() if before[field].get(k) != v}
                edited = {k: v for k, v in edited.items() if merged[field].get(k) != v}
                gone = edited.keys() | (before[field].keys() - mine.keys())
                merged[field] = {k: v for k, v in merged[field].items() if k not in gone} | edited
            elif field == "recompute":
                kept = [key for key in merged[field] if key in mine or key not in before[field]]
                added = [key for key in mine if key not in before[field]]
                merged[field] = tuple(dict.fromkeys(kept + added))
            elif mine != before[field]:
                merged[field] = mine
        return self.but(merged)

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

    def staged(self, cuts: Sequence[str], trainers: int) -> "PlanDraft":
        """With the user's own cuts, and an axis for their stages that other axes make room for."""
        mesh, count = self.mesh(trainers), len(cuts) + 1
        if not cuts:
            return self.renamed(PP, None, trainers) if self.arguments["stages"] else self
        draft = self
        if mesh.get(PP) != count:
            mesh = mesh | {PP: count} if PP in mesh else {PP: count} | mesh
            others = [axis for axis in self._data_first(mesh, trainers) if axis != PP]
            if not others and trainers > count and trainers % count == 0:
                mesh, others = mesh | {"dp": 1}, ["dp"]
            data = [a for a in mesh if a in self.data(trainers) or a not in {PP, *self.mesh(1)}]
            draft = self.with_mesh(_refitted(mesh, others, trainers), data)
        return draft.set(stages=tuple(cuts))._owning(_stage_marks(cuts))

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
        if new is None:
            sizes = _refitted(sizes, self._data_first(sizes, trainers), trainers)
        draft = self.with_mesh(sizes, rename(self.data(trainers))).set(place=place)
        if axis == PP and new is None:
            draft = draft.set(stages=()) if sizes else draft.set(stages=(), mesh=None, data=None)
        proposed = {k: pin for k, pin in place.items() if _mark(k, self.place[k]) in self.proposed}
        return replace(draft, proposed=self.proposed | _marks(proposed))

    def _data_first(self, axes: Collection[str], trainers: int) -> list[str]:
        return sorted(axes, key=lambda axis: axis not in self.data(trainers))

    def _marks(self) -> frozenset[str]:
        recompute, stages = self.arguments["recompute"], self.arguments["stages"]
        return _marks(self.place) | _marks(dict.fromkeys(recompute)) | _stage_marks(stages)

    def _owning(self, marks: frozenset[str]) -> "PlanDraft":
        return replace(self, proposed=self.proposed - marks, own=self.own | marks)


def covered(key: str, pin: Any, names: Names) -> set[str]:
    """The parameters, by their first names, that an entry of ``place`` pins."""
    if key in names:
        return {names[key].name}
    if split_edge(key)[1] or not isinstance(pin, str | tuple):
        return set()
    return {names[name].name for name in matching(key, names) if not misfit(names[name], pin)}


def recomputed(keys: Sequence[str], modules: Sequence[str]) -> tuple[str, ...]:
    """The outermost modules that entries of ``recompute`` name. One that names none is left out."""
    known = [key for key in keys if any(matching(key, modules))]
    return resolve(Plan(recompute=known), (), modules, Workers.of(1)).recompute


def _mark(key: str, pin: Any = None) -> str:
    """Stands for an entry of ``place``, whose pin may be anything, or of ``recompute``."""
    return repr((key, pin))


def _marks(entries: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(_mark(*entry) for entry in entries.items())


def _stage_marks(cuts: Sequence[str]) -> frozenset[str]:
    return frozenset([repr(["stages", *cuts])] if cuts else [])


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
