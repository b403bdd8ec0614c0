"""Loading a checkpoint: verify it, compare it with the job, and only then change anything."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from nbdist import comm
from nbdist._torch import dynamo
from nbdist.checkpoint import contents, drafts
from nbdist.checkpoint.contents import Outline
from nbdist.checkpoint.folder import CheckpointError, read_manifest, verify
from nbdist.plan import Plan
from nbdist.plan.resolution import plain_name
from nbdist.ps.tables import state as table_state
from nbdist.sharding import coordinator
from nbdist.sharding.agreement import attempt
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Source

if TYPE_CHECKING:
    from nbdist.checkpoint.storage import Reader


class Transactions(Protocol):
    """The job's way of changing what its stores hold, on all trainers or on none."""

    def quiesce(self) -> None: ...
    def restore(self, source: Source, then: Callable[[], None]) -> None: ...


@dataclass(frozen=True)
class Checkpoint:
    """What `Job.load` found."""

    step: int
    plan: Plan
    """The plan at the time of saving. Loading keeps the job's own; ``job.apply`` this if wanted."""
    extra: dict[str, Any]
    """Every extra that was saved: plain values as they were, objects as their ``state_dict``."""


def load(
    job: JobState,
    mover: Transactions,
    folder: str | PathLike[str],
    extra: Mapping[str, Any] | None = None,
    *,
    weights_only: bool = False,
) -> Checkpoint:
    """*Together.* See `Job.load`."""
    from nbdist.checkpoint.source import CheckpointSource
    from nbdist.checkpoint.storage import Reader

    job.check_open()
    path = Path(folder).expanduser().absolute()
    targets = {n: x for n, x in contents.checked_extra(extra).items() if hasattr(x, "state_dict")}
    what = f"loading {path}"
    drafts.commit_pending(job)
    coordinator.together(f"job.load() of job {job.name!r}")
    everyone, outline = coordinator.everyone(), Outline.of(job)
    keep_state = weights_only or not job.optimizers
    found: list[Any] = []

    def verify_a_share() -> list[str]:
        found.append(manifest := read_manifest(path))
        verify(path, sorted(manifest.files.items())[everyone.rank :: everyone.size])
        return sorted(manifest.files)

    def examine() -> None:
        reader = Reader(path, found.pop().metadata)
        if problems := _model_problems(outline, reader):
            more = f", and {len(problems) - 4} more" if len(problems) > 4 else ""
            raise CheckpointError(
                f"The checkpoint in {path} is of another model: {'; '.join(problems[:4])}{more}."
            )
        if not keep_state and (problem := _optimizer_problem(job, reader)):
            raise CheckpointError(
                f"The checkpoint in {path} {problem}. Build the optimizer as it was, or load with "
                "weights_only=True."
            )
        small = _Small.read(reader, outline, everyone.rank, everyone.size)
        if absent := sorted(targets.keys() - small.extra.keys()):
            raise CheckpointError(
                f"The checkpoint in {path} has no extra named {absent[0]!r}. It has "
                f"{sorted(small.extra) or 'none'}."
            )
        found.extend((reader, small))

    first, *others = attempt(what, verify_a_share, CheckpointError)
    if any(files != first for files in others):
        raise CheckpointError("The trainers see different checkpoints. Give all the same folder.")
    attempt(what, examine, CheckpointError)
    reader, small = found

    def set_objects(rest: dict[str, Any], states: Mapping[str, Any]) -> None:
        if rest:
            with dynamo.originals(job.model):
                job.model.load_state_dict(rest, strict=False)
        for name, target in targets.items():
            target.load_state_dict(states[name])

    def conclude() -> None:
        if not keep_state:
            groups = [group for optimizer in job.optimizers for group in optimizer.param_groups]
            for live, saved in zip(groups, small.groups, strict=True):
                update_group(live, saved)
        set_objects(small.rest, small.extra)
        if not weights_only:
            job.set_step(small.step)
            if small.random is not None:
                contents.set_random_state(small.random)

    # Users' own load_state_dict may refuse, so it is rehearsed while that can still be undone.
    def rehearse() -> None:
        before = copy.deepcopy((outline.rest, {n: x.state_dict() for n, x in targets.items()}))
        with comm.shield():
            try:
                set_objects(small.rest, small.extra)
            finally:
                set_objects(*before)

    attempt(what, rehearse, CheckpointError)
    mover.quiesce()
    mover.restore(CheckpointSource(job, reader, outline, keep_state), conclude)
    return Checkpoint(small.step, small.plan, small.extra)


@dataclass(frozen=True)
class _Small:
    """All of a checkpoint but parameters, their optimizer state and tables, for one trainer."""

    plan: Plan
    step: int
    random: dict[str, Any] | None
    groups: list[dict[str, Any]]
    rest: dict[str, Any]
    extra: dict[str, Any]

    @classmethod
    def read(cls, reader: Reader, outline: Outline, rank: int, trainers: int) -> _Small:
        def optional(*key: str) -> Any:
            return reader.whole(key) if key in reader.entries else None

        # Steps and extras that differed between trainers go back to the same number of trainers.
        same = bool(reader.children("trainers", str(trainers - 1)))
        own = str(rank) if same and not reader.children("trainers", str(trainers)) else "0"
        extra = {name: reader.whole(("extra", name)) for name in reader.children("extra")}
        for name in reader.children("trainers", own, "extra"):
            extra[name] = reader.whole(("trainers", own, "extra", name))
        rest = copy.copy(outline.rest)  # Keeps the modules' versions, which ride on the dict.
        rest.update((name, reader.whole(("model", name))) for name in outline.rest)
        return cls(
            Plan.from_json(reader.whole(("job",))["plan"]),
            reader.whole(("trainers", own, "step")),
            optional("trainers", str(rank), "random"),
            optional("optimizer", "param_groups") or [],
            rest,
            extra,
        )


def _model_problems(outline: Outline, reader: Reader) -> list[str]:
    wanted: dict[str, tuple[int, ...] | None] = {
        name: tuple(value.shape) if isinstance(value, Tensor) else None
        for name, value in outline.rest.items()
    }
    allowed, problems = set(), []
    for slot, keys in outline.names.items():
        wanted |= dict.fromkeys(keys, tuple(slot.info.shape))
        if len({reader.identity(("model", key)) for key in keys}) > 1:
            problems.append(f"{' and '.join(keys)} are tied here, but not in it")
        for key in keys if slot.info.kind == "table" else ():
            allowed |= {contents.table_entry(key, name)[1] for name in table_state.NAMES}
            rows = contents.table_entry(key, "rows")
            shape = reader.shape(rows) if rows in reader.entries else None
            wanted[rows[1]] = (shape[0] if shape else 0, slot.module.dim)  # type: ignore[assignment]
    for name, shape in wanted.items():
        if ("model", name) not in reader.entries:
            problems.append(f"it lacks {name}")
        elif (saved := reader.shape(("model", name))) != shape and None not in (saved, shape):
            problems.append(f"its {name} has shape {saved}, not {shape}")
    unknown = [name for name in reader.children("model") if name not in wanted]
    return problems + [f"the model lacks {name}" for name in unknown if name not in allowed]


def _optimizer_problem(job: JobState, reader: Reader) -> str | None:
    saved, kind = reader.whole(("job",))["optimizer"], contents.optimizer_kind(job)
    if saved != kind:
        return f"was saved with {saved or 'no optimizer'}, but this job has {kind}"
    theirs = [
        set(map(plain_name, group["params"]))
        for group in reader.whole(("optimizer", "param_groups"))
    ]
    if theirs != [set(group["params"]) for group in contents.param_groups(job)]:
        return "has other parameter groups than this job's optimizer"
    return None


def update_group(live: dict[str, Any], saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        if isinstance(current := live.get(name), Tensor) and isinstance(value, Tensor):
            value = value.to(current.device)
        # Which kernels run is this machine's affair, and decides where step counts live.
        if name not in ("params", "foreach", "fused", "capturable"):
            live[name] = value
