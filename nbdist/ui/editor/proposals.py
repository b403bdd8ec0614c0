"""Drafts that the editor writes: presets, and what Suggest finds."""

from nbdist.plan import PP, Plan, PlanError, Workers
from nbdist.plan.errors import listing, suggest
from nbdist.plan.syntax import blame, whole_number
from nbdist.ui.editor.draft import PlanDraft
from nbdist.ui.editor.session import Session
from nbdist.ui.editor.subjects import imagined

PRESETS = {
    "data_parallel": "Data parallel",
    "zero3": "ZeRO-3",
    "tensor_parallel": "Tensor parallel",
    "two_d": "2-D: tensor parallel and ZeRO-3",
    "pipeline": "Pipeline",
    "expert_parallel": "Expert parallel",
    "servers": "Everything on the servers",
}
_PRESET_FIELDS = ("mesh", "data", "place", "run", "stages", "microbatches")


def preset(name: str, session: Session) -> None:
    """A preset says where tensors live. The draft keeps its other options."""
    if name not in PRESETS:
        raise PlanError(f"There is no preset {name!r}. {suggest(name, PRESETS, 'presets')}")
    with session.lock:
        info = session.job()
        workers = info.workers
        if session.after and not session.subject.is_live:
            workers = Workers.of(session.after.mesh.size, session.servers)
    if name in ("data_parallel", "servers"):
        place = {"*": "ps"} if name == "servers" else None
        plan = Plan(mesh={"dp": len(workers.trainers)}, place=place)
    else:
        session.predictions.prepare(info)
        plan = session.predictions.ask("preset", name, workers)
    chosen = {field: plan.to_dict()[field] for field in _PRESET_FIELDS}
    session.edit(lambda draft: draft.proposing(draft.set(**chosen)))


def balance(count: int | None, session: Session) -> None:
    """Draft that many stages of equal time; by default, as many as the draft's mesh is for."""
    with session.lock, blame("stages"):
        info, draft, trainers = session.job(), session.draft, session.trainers()
        count = whole_number(draft.mesh(trainers).get(PP, 2) if count is None else count, 1)
    found = Plan()
    if count > 1:
        session.predictions.prepare(info)
        plan = draft.staged([f"<cut {index}>" for index in range(1, count)], trainers).plan
        workers = info.workers
        if not session.subject.is_live:
            workers = imagined(plan, trainers, session.servers)
        found = session.predictions.ask("balance", plan, workers, session.hardware())

    def change(draft: PlanDraft) -> PlanDraft:
        return draft.staged(found.stages, trainers).set(microbatches=found.microbatches)

    session.edit(change)


def search(session: Session) -> None:
    """Draft the fastest plan that fits and keeps the user's own pins, and say which those are."""
    with session.lock:
        info, start, workers = session.job(), session.draft, session.workers()
    session.predictions.prepare(info)
    own = start.without_proposed()
    pins = (own.staged((), len(workers.trainers)) if own.has_proposed_stages else own).plan
    if not all(map(start.is_own, pins.place)):
        whole = session.predictions.ask("preset_entries", start.plan, workers)
        pins = pins.replace(
            place={k: pin for k, pin in pins.place.items() if k not in whole or start.is_own(k)}
        )
    kept = _kept(pins)
    try:
        memory = session.limit or session.subject.gpu_memory
        found = session.predictions.ask("suggest", pins, workers, memory, session.hardware())
    except PlanError as error:
        raise PlanError(f"{error} {kept}", error.field, error.key) from None

    def change(draft: PlanDraft) -> PlanDraft:
        proposal = draft.proposing(PlanDraft.of(found), kept=pins)
        if draft is start:
            return proposal
        return proposal.but(draft.rebased(start.plan, found).arguments)  # it changed meanwhile

    session.edit(change, notice=kept)


def _kept(pins: Plan) -> str:
    entries = [*pins.place, *pins.run]
    if pins.stages:
        also = f", and your pin{'s' * (len(entries) > 1)} on {listing(entries)}" if entries else ""
        return f"Suggest kept the mesh and your stages{also}."
    if not entries:
        return "Suggest had no pins of yours to keep."
    on_axes = any(isinstance(pin, tuple) and any(pin) for pin in pins.place.values())
    pin = "pins" if len(entries) > 1 else "pin"
    return f"Suggest kept {'the mesh and ' * on_axes}your {pin} on {listing(entries)}."
