"""Put a plan in force as a transaction: stage the tensors that change, vote, and switch over.

Until the switch the old placements are untouched, so a failure at any point loses nothing. The
price is that a moving tensor is held in both places meanwhile.
"""

from collections.abc import Callable, Sequence

import torch

from nbdist.job.kept import KeptAliases
from nbdist.job.survey import Target
from nbdist.plan import Layout, Mesh, Placement
from nbdist.sharding import parameter, precision
from nbdist.sharding.agreement import Agreement
from nbdist.sharding.parameter import ParameterHandler
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Move, Slot, Source, Store, specs_of


class Mover:
    """``settle`` hands the stores what the job's hooks hold; ``rehook`` follows a switch."""

    def __init__(
        self,
        state: JobState,
        agreement: Agreement,
        kept: KeptAliases,
        target: Target,
        store_for: Callable[[Slot, Placement], Store],
        handler_for: Callable[[Slot], ParameterHandler],
        settle: Callable[[], None],
        rehook: Callable[[Target], None],
    ) -> None:
        self._state, self._agreement, self.target = state, agreement, target
        self._kept = kept
        self._store_for, self._handler_for = store_for, handler_for
        self._settle, self._rehook = settle, rehook

    def quiesce(self) -> None:
        """*Together.* Bring everything that is under way into the stores."""
        self._settle()
        for store in self._state.stores:
            store.quiesce()

    def restore(self, source: Source, then: Callable[[], None]) -> None:
        """*Together.* Every slot keeps its placement, and takes its content from ``source``."""
        self.move(self.target, self._state.slots, then, source)

    def move(
        self,
        target: Target,
        slots: Sequence[Slot],
        then: Callable[[], None] = lambda: None,
        source: Source | None = None,
    ) -> None:
        """*Together.* Give ``slots`` their placements in ``target``. ``then`` ends the switch."""
        state, resolved, placements = self._state, target.resolved, target.placements
        state.index_optimizers()
        stores = {
            slot: self._store_for(slot, placements[slot.name])
            for slot in slots
            if source
            or slot.placement != placements[slot.name]
            or not slot.store.keeps(slot, resolved)
        }
        self._kept.check_move(
            [s for s in stores if s.intercepted == _is_plain(placements[s.name], resolved.mesh)]
        )
        aliased = self._kept.aliased(stores)
        try:
            with torch.inference_mode(False), torch.no_grad():
                specs = specs_of(list(stores), lambda slot: source or slot.store)
                for store in dict.fromkeys(stores.values()):
                    own = (slot for slot in stores if stores[slot] is store)
                    moves = [Move(s, placements[s.name], source or s.store, specs[s]) for s in own]
                    store.stage(moves, resolved)
        except BaseException:
            for store in state.stores:
                store.abandon()
            raise

        fresh = source is not None or any(slot.placement is None for slot in stores)

        def switch() -> None:
            before = self._kept.before_move(stores, aliased, source is not None)
            self._switch(target, stores)
            self._kept.after_move(before)
            then()

        self._agreement.commit(f"a change of plan for job {state.name!r}", torch.no_grad()(switch))
        if fresh:
            self._kept.refresh(everyone=True)

    def _switch(self, target: Target, stores: dict[Slot, Store]) -> None:
        state = self._state
        for slot in state.slots:
            precision.stop_casting(slot.param)
            slot.follow(target.resolved.plan)
        for slot, store in stores.items():
            slot.store.release(slot)
            if optimizer := state.optimizer_of(slot):
                optimizer.state.pop(slot.param, None)
            slot.store, slot.placement = store, target.placements[slot.name]
            store.adopt(slot)
            if slot.intercepted:
                parameter.free_storage(slot, self._handler_for(slot))
        for store in state.stores:
            store.slots = [slot for slot in state.slots if slot.store is store]
        for slot in state.slots:
            if slot.param_dtype and slot.placement and not slot.intercepted:
                precision.start_casting(slot.param, self._handler_for(slot))
        state.intercepted = [slot for slot in state.slots if slot.intercepted]
        self.target, state.plan, state.version = target, target.resolved.plan, state.version + 1
        for store in state.stores:
            store.arrange(target.resolved)
        self._rehook(target)


def _is_plain(placement: Placement, mesh: Mesh) -> bool:
    return isinstance(placement, Layout) and placement.is_replicated(mesh)
