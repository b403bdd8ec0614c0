"""What can be said about a pipeline's stages without running the model."""

from collections.abc import Mapping, Sequence

from nbdist.plan.errors import PlanError
from nbdist.plan.mesh import PP
from nbdist.plan.syntax import Pin, blame, dim_axes


def check_pipeline(
    cuts: Sequence[str], mesh: Mapping[str, int], data: Sequence[str], place: Mapping[str, Pin]
) -> None:
    """Refuse a plan whose other arguments don't leave `PP` to its stages."""
    count = len(cuts) + 1
    with blame("stages"):
        if PP not in mesh:
            raise PlanError(
                f'Stages lie along an axis "{PP}", and the mesh has none. Give it one of size '
                f'{count}, as in mesh={{"{PP}": {count}}}.'
            )
        if (size := mesh[PP]) != count:
            remedy = f"Name {size - 1}" if size > 1 else "Leave stages out"
            raise PlanError(
                f"Stage 0 begins with the model and each module here begins another, which makes "
                f'{count} stages, but the axis "{PP}" has size {size}. {remedy}, or make its size '
                f"{count}."
            )
    with blame("data"):
        if PP in data:
            raise PlanError(f'The stages lie along "{PP}", so it can\'t also be a data axis.')
    for key, pin in place.items():
        with blame("place", key):
            if not isinstance(pin, str) and any(PP in dim_axes(entry) for entry in pin):
                raise PlanError(
                    f'The stages lie along "{PP}", so it can\'t also split a tensor. Use another '
                    "axis: each tensor is on the stage that uses it."
                )


def stages_by_order(cuts: Sequence[str], modules: Sequence[str]) -> dict[str, int]:
    """Each module's stage, if the model runs its modules in the order in which it lists them."""
    begins = {name: stage for stage, name in enumerate(cuts, 1)}
    stage, found = 0, {}
    for name in modules:
        stage = found[name] = begins.get(name, stage)
    return found
