"""The editor's presets."""

from nbdist.plan import Plan, PlanError
from nbdist.plan.errors import suggest
from nbdist.ui.editor.session import Session

NAMES = {
    "data_parallel": "Data parallel",
    "zero3": "ZeRO-3",
    "tensor_parallel": "Tensor parallel",
    "two_d": "2-D: tensor parallel and ZeRO-3",
    "servers": "Everything on the servers",
}


def make(name: str, session: Session) -> Plan:
    if name not in NAMES:
        raise PlanError(f"There is no preset {name!r}. {suggest(name, NAMES, 'presets')}")
    trainers = len(session.job().workers.trainers)
    if session.after and not session.subject.is_live:
        trainers = session.after.mesh.size
    if name in ("data_parallel", "servers"):
        return Plan(mesh={"dp": trainers}, place={"*": "ps"} if name == "servers" else None)

    from nbdist.spmd import presets

    study = session.need_study()
    if name == "zero3":
        return presets.zero3(study.model).replace(mesh={"dp": trainers})
    if name == "tensor_parallel":
        return presets.tensor_parallel(study.model, study.tracer, tp=trainers)
    # Tensor parallelism wants the fast links inside one host, which seldom has over eight GPUs.
    widths = [tp for tp in (8, 4, 2, 3, 5, 7) if trainers % tp == 0 and trainers > tp]
    if not widths:
        raise PlanError(f"A 2-D mesh needs two axes of 2 or more, which {trainers} trainers lack.")
    return presets.two_d(study.model, study.tracer, dp=trainers // widths[0], tp=widths[0])
