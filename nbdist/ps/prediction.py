"""The bytes that a served parameter moves and takes up. Plain arithmetic, with no cluster."""

from collections.abc import Iterator
from typing import NamedTuple

from nbdist.plan import Device, ParamInfo, Plan, Served, Workers

_ID_BYTES = 8


class ServedTransfer(NamedTuple):
    """The fields of the record that the meter would make."""

    phase: str
    kind: str
    tensor: str
    op: str
    src: Device
    dst: Device
    bytes: int


def mode_of(placement: Served, plan: Plan) -> str:
    """A module that runs on a server has no copy for trainers to train, so geo is async there."""
    return "async" if plan.ps_mode == "geo" and placement.module is not None else plan.ps_mode


def transfers(
    info: ParamInfo,
    placement: Served,
    plan: Plan,
    workers: Workers,
    trained: bool = True,
    rows: int | None = None,
) -> Iterator[ServedTransfer]:
    """One steady step of a parameter that each trainer's forward reads.

    ``trained`` is whether it gets a gradient. ``rows`` is how many distinct rows of a sparse
    embedding one trainer looks up; they are taken to spread evenly. In geo mode these are the
    transfers of a step that exchanges, which is one in ``plan.geo_steps``.
    """
    trained = trained and info.requires_grad
    geo = mode_of(placement, plan) == "geo"
    for block in placement.blocks if placement.module is None else ():
        count, ids = info.block_bytes(block) // info.itemsize, 0
        if info.kind == "sparse" and rows is not None and not geo:
            touched = rows * (block.stop - block.start) // max(info.rows, 1)
            count, ids = touched * info.numel // max(info.rows, 1), touched * _ID_BYTES
        elif not (trained if geo else info.requires_grad):
            continue  # trainers keep a frozen tensor after its first pull
        size = count * (info if geo else info.computed(plan)).itemsize
        pushed = count * info.reduced(plan).itemsize + ids
        for trainer in workers.trainer_devices if size else ():
            if trainer.worker == block.device.worker:
                continue
            out, back = (trainer, block.device), (block.device, trainer)
            if ids:
                yield ServedTransfer("forward", "other", info.name, "push", *out, ids)
            yield ServedTransfer("forward", "parameter", info.name, "pull", *back, size)
            if geo:
                yield ServedTransfer("update", "parameter", info.name, "push", *out, size)
            elif trained:
                yield ServedTransfer("backward", "gradient", info.name, "push", *out, pushed)
