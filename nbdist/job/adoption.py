"""Take in parameters that were added, replaced, renamed or resized after `distribute`.

The result is that of wrapping the changed model in DDP again: new parameters start from trainer0's
values. The others stay where they are, and those that have left the model become plain tensors.
"""

import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from nbdist import comm
from nbdist._torch import tensors
from nbdist.job import checks
from nbdist.job.moves import Mover
from nbdist.job.structure import Structure
from nbdist.job.survey import Survey, Target, target
from nbdist.plan import Layout, ParamInfo, Plan, PlanError
from nbdist.plan.resolution import matching
from nbdist.plan.syntax import split_edge
from nbdist.sharding import coordinator, precision
from nbdist.sharding.agreement import Agreement
from nbdist.sharding.parameter import Intercepted
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Slot


class Adopter:
    """``apply`` puts a plan in force. ``rehook`` follows any change of the model's members."""

    def __init__(
        self,
        state: JobState,
        mover: Mover,
        agreement: Agreement,
        survey: Callable[[], Survey],
        apply: Callable[[Survey, Plan], None],
        rehook: Callable[[], None],
    ) -> None:
        self._state, self._mover, self._agreement = state, mover, agreement
        self._survey, self._apply, self._rehook = survey, apply, rehook
        self._seen: Structure | None = None
        self._rebound: set[int] = set()
        self._by_forward = self._adopting = self._current = False
        self._unplaced: Plan | None = None

    def note(self) -> None:
        """A move has rebound parameters. `before_move` has taken in all other changes."""
        if not self._adopting:
            self._seen = Structure(self._state.model)

    def before_forward(self, trains: bool) -> bool:
        """Returns whether the job stays behind the model: one trainer may be evaluating alone."""
        self._current = not self._has_changed()
        if self._current:
            return False
        members = list(self._state.model.parameters())
        if not all(isinstance(p, nn.Parameter) for p in members) or tensors.in_functional_call():
            return False  # the tensors are lent for this call, and a recorder takes them as inputs
        if trains:
            self._adopt()
            self._current = True
        return not trains

    def after_forward(self) -> None:
        """A model may rebuild a parameter in each forward. DDP leaves those alone."""
        if self._current and self._seen is not None and self._seen.has_other_members():
            self._by_forward, self._seen = True, Structure(self._state.model)
            self._rehook()

    def before_step(self) -> None:
        self._catch_up(self._has_changed())

    def before_move(self) -> None:
        self._catch_up(self._has_changed() or self._by_forward)

    @contextmanager
    def closing(self) -> Iterator[None]:
        """A job that ends need not take in new parameters, which may be beyond its plan."""
        if self._seen is not None and (self._rebound or self._seen.rebound()):
            self._adopt()
        self._adopting = True
        try:
            yield
        finally:
            self._adopting = False

    def _catch_up(self, due: bool) -> None:
        if self._adopting or not (due or self._by_forward):
            return
        known = {id(slot.param) for slot in self._state.slots}
        trained = _optimized(self._state)
        new = {n: p for n, p in self._state.model.named_parameters() if id(p) not in known}
        late = [name for name, p in new.items() if id(p) in trained and p.grad is not None]
        if late or due:
            self._adopt()
        if late:
            raise RuntimeError(
                f"{late[0]} was added to the model after this step's forward began, so its value "
                "and gradient were each trainer's own. It has joined the job now, with trainer0's "
                "value. Call optimizer.zero_grad(), and run the step again."
            )

    def _has_changed(self) -> bool:
        if self._seen is None or self._adopting:
            return False
        if self._rebound or self._unplaced is not None:
            return True
        return self._seen.has_other_members() or bool(self._seen.rebound())

    def _adopt(self) -> None:
        """*Together*, if any parameter has changed."""
        assert self._seen is not None
        self._rebound |= self._seen.rebound()
        _check(self._state.model)
        found, slots = self._survey(), self._state.slots
        now = [(id(p), info.aliases) for p, info in zip(found.params, found.infos, strict=True)]
        same = now == [(id(slot.param), slot.info.aliases) for slot in slots]
        self._adopting = True
        try:
            if self._rebound or not same:
                self._replace_slots(found)
            if self._unplaced is not None:
                self._apply(self._survey(), self._unplaced)
            else:
                self._rehook()
        finally:
            self._adopting = False
        self._seen, self._by_forward, self._unplaced = Structure(self._state.model), False, None

    def _replace_slots(self, found: Survey) -> None:
        state, old = self._state, self._mover.target
        _compare(state, found.infos)
        known = {id(slot.param) for slot in state.slots}
        for info, param in zip(found.infos, found.params, strict=True):
            if isinstance(param, Intercepted) and id(param) not in known:
                raise ValueError(f"{info.name} belongs to another job. Close that job first.")
        infos = dict(zip(map(id, found.params), found.infos, strict=True))
        staying = {s: infos[id(s.param)] for s in state.slots if id(s.param) in infos}
        staying = {s: info for s, info in staying.items() if id(s.param) not in self._rebound}
        plan = self._unplaced or _carried(found, old, state.slots, staying)
        checks.check(found, target(found, plan, comm.world().workers, None))

        self._mover.quiesce()
        mesh_store = state.stores[0]
        leaving = [
            slot
            for slot in state.intercepted
            if id(slot.param) not in self._rebound
            and (
                slot not in staying
                or (slot.store is not mesh_store and staying[slot].name != slot.name)
            )
        ]
        for slot in (slot for slot in leaving if slot.info.kind == "table"):
            raise RuntimeError(
                f"The table {slot.name} was removed or renamed after nbdist.distribute(). Put it "
                "back, and call job.close() before you change it."
            )
        if leaving:
            whole = {slot.name: Layout.replicated(len(slot.info.shape)) for slot in leaving}
            local = replace(old.resolved, run={})
            self._mover.move(Target(local, old.placements | whole, old.completion), leaving)

        states = {
            slot: slot.store.read_state(slot)
            for slot in state.intercepted
            if slot not in staying and slot.param.shape == slot.info.shape
        }

        def switch() -> None:
            for slot in state.slots:
                if slot not in staying:
                    precision.stop_casting(slot.param)
                if slot not in staying and slot.intercepted:
                    _drop(state, slot, states.get(slot))
            _hand_over(state, found)
            kept = {id(slot.param): slot for slot in staying}
            rows = enumerate(zip(found.infos, found.params, found.owners, strict=True))
            state.slots = [_slot(kept, index, *row, mesh_store) for index, row in rows]
            for store in state.stores:
                store.slots = [slot for slot in state.slots if slot.store is store]
            state.intercepted = [slot for slot in state.slots if slot.intercepted]
            self._rebound, self._unplaced = set(), plan
            self._seen = Structure(state.model)
            self._rehook()
            state.index_optimizers()

        self._agreement.commit(f"a change of the parameters of job {state.name!r}", switch)


def _check(model: nn.Module) -> None:
    for name, param in model.named_parameters():
        fault = None
        if nn.parameter.is_lazy(param):
            fault = "has no shape yet. Run a batch through its module before you add that"
        elif not issubclass(type(param), nn.Parameter):
            fault = f"is a {type(param).__name__}, which nbdist can't place. Use an nn.Parameter"
        elif param.is_meta:
            fault = "is on the meta device. Give it a value on this trainer's device"
        if fault:
            raise ValueError(f"{name}, which is new since nbdist.distribute(), {fault}.")


def _compare(state: JobState, infos: Collection[ParamInfo]) -> None:
    shapes = [(info.name, info.shape, info.dtype) for info in infos]
    what = f"taking in the changed parameters of job {state.name!r}"
    if len(set(coordinator.together(what, zlib.crc32(repr(shapes).encode())))) > 1:
        every = list(map(set, coordinator.everyone().share_object(shapes, what)))
        odd = sorted(set.union(*every) - set.intersection(*every))
        raise ValueError(
            f"The trainers' models now differ in {odd[0][0] if odd else 'their order'}. Make the "
            "same change to the model on every trainer."
        )


def _carried(
    found: Survey, old: Target, slots: Collection[Slot], staying: Mapping[Slot, ParamInfo]
) -> Plan:
    """The plan in force if it pins the old parameters as before, else one that lists their pins."""
    plan, keys = old.resolved.plan, old.resolved.keys
    pins = {slot: plan.place[keys[slot.name]] for slot in slots if slot.name in keys}
    try:
        new = target(found, plan, comm.world().workers, None).resolved.keys
        if all(plan.place.get(new.get(i.name, "")) == pins.get(s) for s, i in staying.items()):
            return plan
    except PlanError:
        pass
    dims = {info.name: len(info.shape) for info in found.infos}
    place = {s.name: pin for s, pin in pins.items() if dims.get(s.name) == len(s.info.shape)}
    place |= {info.name: pins[slot] for slot, info in staying.items() if slot in pins}
    for edge in old.resolved.activations:
        if split_edge(edge)[0] in found.modules:
            place[edge] = plan.place[keys[edge]]
    if gone := [cut for cut in old.resolved.stages if cut not in found.modules]:
        warnings.warn(
            f"A stage began at {gone[0]}, which is no longer in the model, so the job has no "
            "stages now. Cut it again with job.apply().",
            stacklevel=1,
        )
    if plan.stages:
        stages = () if gone else old.resolved.stages
        plan = plan.replace(stages=stages, microbatches=None if gone else plan.microbatches)
    return plan.replace(
        place=place,
        run={key: where for key, where in plan.run.items() if matching(key, found.modules)},
        recompute=[key for key in plan.recompute if matching(key, found.modules)],
    )


def _optimized(state: JobState) -> set[int]:
    groups = (group for optimizer in state.optimizers for group in optimizer.param_groups)
    return {id(param) for group in groups for param in group["params"]}


def _hand_over(state: JobState, found: Survey) -> None:
    """After ``load_state_dict(assign=True)`` an optimizer holds only tensors that nothing uses."""
    trained, present = _optimized(state), set(map(id, found.params))
    rows = zip(found.infos, found.params, found.owners, strict=True)
    idle = {i.name: (p, owner) for i, p, owner in rows if p.requires_grad and id(p) not in trained}
    heirs: dict[int, Tensor] = {}
    names, orphans = [], []
    for slot in state.slots:
        old = slot.param
        if id(old) in trained and id(old) not in present and slot.name in idle:
            new, owner = idle[slot.name]
            if owner is slot.module and (new.shape, new.dtype) == (old.shape, old.dtype):
                heirs[id(old)] = new
                names.append(slot.name)
            else:
                orphans.append(slot.name)
    for optimizer in state.optimizers:
        for group in optimizer.param_groups:
            for old in group["params"]:
                if id(old) in heirs and old in optimizer.state:
                    optimizer.state[heirs[id(old)]] = optimizer.state.pop(old)
            group["params"][:] = [heirs.get(id(old), old) for old in group["params"]]
    if names:
        warnings.warn(
            f"{_some(names)} replaced by a new Parameter, which has taken the old one's place in "
            "the optimizer. Plain PyTorch would stop training it.",
            stacklevel=1,
        )
    if orphans:
        warnings.warn(
            f"{_some(orphans)} replaced, and the optimizer still holds the old one. To train the "
            "new one, pass it to optimizer.add_param_group().",
            stacklevel=1,
        )


def _some(names: list[str]) -> str:
    return f"{names[0]} was" if len(names) == 1 else f"{names[0]} and {len(names) - 1} more were"


def _drop(state: JobState, slot: Slot, entries: dict[str, Any] | None) -> None:
    """The slot's parameter has been given memory of its own. ``entries`` still fit that."""
    slot.store.release(slot)
    if optimizer := state.optimizer_of(slot):
        optimizer.state.pop(slot.param, None)
        if entries:
            optimizer.state[slot.param] = entries


def _slot(
    kept: Mapping[int, Slot], index: int, info: ParamInfo, param: Any, owner: nn.Module, store: Any
) -> Slot:
    if (slot := kept.get(id(param))) is None:
        return Slot(index, info, param, owner, store)
    slot.index, slot.info, slot.name, slot.module = index, info, info.name, owner
    return slot
