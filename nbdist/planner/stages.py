"""What each stage of a pipeline holds and computes."""

from dataclasses import dataclass

from nbdist.planner import memory, timing
from nbdist.planner.hardware import Hardware
from nbdist.planner.step import PlannedStep


@dataclass(frozen=True)
class StageEstimate:
    """One stage of an `Explanation`. The first ``begins`` at ``""``, the model itself.

    ``trainers`` are its sub-mesh, and ``parameters`` the names of those that live there.
    ``seconds`` is a trainer's forward and backward in a step, without waits. ``peak`` and
    ``activations`` are the bytes of its fullest trainer.
    """

    begins: str
    trainers: tuple[str, ...]
    parameters: tuple[str, ...]
    seconds: float
    peak: int
    activations: int


def estimates(step: PlannedStep, hardware: Hardware, held: memory.Memory) -> list[StageEstimate]:
    if not step.mesh.staged:
        return []
    found, peaks = [], held.trainers.sum(1) + held.working
    for stage, begins in enumerate(["", *step.target.resolved.stages]):
        ranks = step.ranks(stage)
        found.append(
            StageEstimate(
                begins,
                tuple(f"trainer{rank}" for rank in ranks),
                tuple(info.name for info, layout in step.held(stage) if layout.stages),
                timing.compute_time(step, hardware, stage),
                int(peaks[ranks].max()),
                memory.activations(step, stage),
            )
        )
    return found
