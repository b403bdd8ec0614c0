"""Move what is kept of a job into a new one. It is one more transaction, as loading is."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nbdist import comm
from nbdist._torch import dynamo
from nbdist.checkpoint import contents
from nbdist.checkpoint.loading import update_group
from nbdist.job.job import Job
from nbdist.job.resume import collecting, salvage
from nbdist.job.resume.salvage import Salvage, listed
from nbdist.job.survey import Survey, Target
from nbdist.ps.optimizers import fresh_state
from nbdist.sharding import coordinator
from nbdist.sharding.agreement import attempt
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Content, ContentSpec, Slot, Source
from nbdist.sharding.tiles import Tile, whole_tile


class ResumeError(RuntimeError):
    """``resume=True`` can't take over all of a job. What was kept of it still is."""


class Takeover:
    """Making one changes nothing. Unless ``partial``, it raises if anything is lost or differs."""

    def __init__(self, kept: Salvage, found: Survey, partial: bool) -> None:
        self.kept, record = kept, kept.record
        self._gaps = ["its last update failed, so its values may be corrupt"] * record.unsound
        self._names = self._match_parameters(found)
        self._rest = self._match_rest(found)
        self._keeps_state = self._match_optimizers(found)
        if self._gaps and not partial:
            pull = f", or pull job.state_dict() from {kept.keepers[0]}" if kept.keepers else ""
            raise ResumeError(
                f"Job {record.name!r} can't be resumed as it was: {'; '.join(self._gaps)}. Nothing "
                f'has changed. Pass resume="partial" to take over the rest{pull}. Without resume= '
                "the job starts afresh, and can job.load() a checkpoint."
            )

    @classmethod
    def prepare(cls, name: str, old: Job | None, found: Survey, partial: bool) -> "Takeover | None":
        """*Together.* ``old`` is the job of that name, if one is running."""
        if old is not None:
            old.state.run_after_step()
            old.mover.quiesce()
            with torch.no_grad():
                collecting.collect(old, coordinator.everyone())
            salvage.take_stock(coordinator.everyone())
        if (kept := salvage.find(name)) is None:
            return None
        made = []
        try:
            attempt("resuming", lambda: made.append(cls(kept, found, partial)), ResumeError)
        except ResumeError:
            if old is not None:
                salvage.drop(name)
            raise
        return made[0]

    def restore(self, job: Job, first: Target) -> None:
        """*Together.* Give the slots that are taken over their placements in ``first``."""
        state, record = job.state, self.kept.record

        def conclude() -> None:
            if self._rest:
                with dynamo.originals(state.model):
                    state.model.load_state_dict(self._rest, strict=False)
            state.set_step(record.step)
            state.resumed = record.step > 0 and not self._gaps
            if self._keeps_state:
                groups = [group for one in state.optimizers for group in one.param_groups]
                for live, kept in zip(groups, copy.deepcopy(record.groups), strict=True):
                    update_group(live, kept)
                assert job.stepper is not None
                job.stepper.skip({state.optimizers[index] for index in record.stepped})

        slots = [slot for slot in state.slots if slot.name in self._names]
        job.mover.move(first, slots, conclude, _Kept(self.kept, state, self._keeps_state))
        if self._keeps_state and record.step and record.schedules is not None:
            job.readiness.schedules.resume(record.schedules, copy.deepcopy(record.groups))

    def warn(self, job: Job) -> None:
        notes, record = list(self.kept.notes), self.kept.record
        if self._gaps:
            notes.append(f"It is not as it was: {'; '.join(self._gaps)}.")
        if record.stepped and self._keeps_state:
            kinds = " and ".join(type(job.optimizers[index]).__name__ for index in record.stepped)
            notes.append(
                f"{kinds} had made its update of that step, and skips it now. The other "
                "optimizers' gradients come from the weights that it has updated."
            )
        if notes and comm.world().rank == 0:
            text = f"Job {record.name!r} goes on from step {record.step}. {' '.join(notes)}"
            warnings.warn(text, stacklevel=3)

    def _match_parameters(self, found: Survey) -> set[str]:
        kept, record, fitting, odd = self.kept, self.kept.record, set(), []
        for info, owner in zip(found.infos, found.owners, strict=True):
            old, is_table = record.params.get(info.name), info.kind == "table"
            if (
                old is None
                or old.shape != info.shape
                or is_table != (old.kind == "table")
                or (is_table and record.tables[info.name][0].dim != owner.dim)
            ):
                odd.append(info.name)
            elif info.name not in kept.lost:
                fitting.add(info.name)
        if kept.lost:
            self._gaps.append(kept.losses)
        if odd:
            self._gaps.append(f"it had no {listed(odd)} of that shape")
        if missing := sorted(record.params.keys() - {info.name for info in found.infos}):
            self._gaps.append(f"this model lacks {listed(missing)}")
        return fitting

    def _match_rest(self, found: Survey) -> dict[str, Any]:
        params, kept = set(map(id, found.params)), self.kept.rest()
        rest, odd = contents.state_without_tables(found.model), []  # it carries modules' versions
        for key, value in list(rest.items()):
            if id(value) in params:
                del rest[key]
            elif kept is None or key not in kept or not _fits(key, kept[key], value):
                odd.append(key)
                del rest[key]
            else:
                rest[key] = kept[key]
        if odd and kept is None:
            self._gaps.append(f"{listed(odd)} died with the trainers")
        elif odd:
            self._gaps.append(f"it had no {listed(odd)} of that shape")
        return rest

    def _match_optimizers(self, found: Survey) -> bool:
        record = self.kept.record
        kind = " and ".join(type(one).__name__ for one in found.reaches) or None
        names = {id(p): info.name for p, info in zip(found.params, found.infos, strict=True)}
        groups = [group["params"] for one in found.reaches for group in one.param_groups]
        if kind is None or record.optimizer is None:
            return False
        if kind != record.optimizer:
            self._gaps.append(f"its optimizer was {record.optimizer}, not {kind}")
        elif [{names[id(p)] for p in one} for one in groups] != [
            set(group["params"]) for group in record.groups
        ]:
            self._gaps.append("its optimizer had other parameter groups")
        else:
            return True
        return False


def _fits(key: str, kept: Any, value: Any) -> bool:
    tensors = isinstance(kept, Tensor) and isinstance(value, Tensor)
    return not tensors or key.endswith("_extra_state") or kept.shape == value.shape


class _Kept(Source):
    """Each trainer reads what it is to hold, from whichever workers have it."""

    def __init__(self, kept: Salvage, job: JobState, keeps_state: bool) -> None:
        self._kept, self._job, self._keeps_state = kept, job, keeps_state
        self._options = {slot: group.options for group in job.groups() for slot in group.slots}

    def specs(self, slots: Sequence[Slot]) -> list[ContentSpec]:
        return [ContentSpec() for _ in slots]

    def export(self, slot: Slot, spec: ContentSpec) -> Content | None:
        return None if comm.world().rank else self.read_shard(slot, whole_tile(slot.info.shape))

    def read_shard(self, slot: Slot, tile: Tile) -> Content:
        device, dtype = slot.param.device, slot.dtype
        options = self._options.get(slot) if self._keeps_state else None
        part = self._kept.read(slot.name, tile, device, options, copied=False)
        if (old := part.value.dtype) is not dtype:
            part.value = part.value.to(dtype)
            for key, entry in part.state.items():
                if isinstance(entry, Tensor) and entry.dtype is old and key != "step":
                    part.state[key] = entry.to(dtype)
        if not self._keeps_state and (optimizer := self._job.optimizer_of(slot)):
            part.state = fresh_state(optimizer, slot.param, part.value)
        return part

    def saved_table(self, slot: Slot) -> Any:
        return self._kept.table(slot.name)
