"""The functions that the notebook asks a worker to run."""

import sys
from pickle import PicklingError
from typing import Any

import torch

from nbdist import comm
from nbdist.rpc.serializer import Packed
from nbdist.runtime.boundary import Position
from nbdist.worker import names
from nbdist.worker.boot import this_worker
from nbdist.worker.names import Shipment
from nbdist.worker.results import ResultPacker
from nbdist.worker.tasks import resolve


def run_cell(code: str, name: str, shipment: Shipment, settle: bool) -> None:
    comm.begin_cell()
    _forget_out_of_memory()
    names.install(shipment)
    with names.explaining_gaps(shipment):
        this_worker().shell.execute(code, name)
    _settle(settle)


def call(shipment: Shipment, settle: bool) -> Packed:
    comm.begin_cell()
    function, args, kwargs = names.install(shipment)
    with names.explaining_gaps(shipment):
        packed = ResultPacker().pack(function(*args, **kwargs))
    _settle(settle)
    return packed


def call_named(function: str, arguments: Packed) -> Packed:
    return ResultPacker().pack(resolve(function)(*arguments.load()))


def push(shipment: Shipment) -> Position | None:
    names.install(shipment)
    return this_worker().tasks.paused_at


def evaluate(wanted: tuple[str, Shipment] | None, root: int | None, settle: bool) -> Any:
    """Pack an expression's value; with None, only serve the trainers that do.

    In a pull, ``root`` is the rank whose value is wanted. The others give only their shards.
    """
    parcel = None
    if wanted is not None:
        expression, shipment = wanted
        names.install(shipment)
        with names.explaining_gaps(shipment):
            value = eval(compile(expression.strip(), "<expression>", "eval"), names.namespace())
        packer = ResultPacker(root)
        try:
            packed = packer.pack(value)
        except (TypeError, AttributeError, PicklingError) as error:
            raise TypeError(f"`{expression}` can't be sent to the notebook: {error}") from None
        is_root = root in (None, -1, comm.world().rank)
        parcel = packed if is_root else None, packer.packed_shards()
    _settle(settle)
    return parcel


def synchronize() -> None:
    if comm.world().device.type == "cuda":
        torch.cuda.synchronize()


def recover(epoch: int, replaced: frozenset[str]) -> None:
    comm.recover(epoch, replaced)


def _settle(wanted: bool) -> None:
    """Serve the trainers that still read sharded parameters."""
    job = sys.modules.get("nbdist.job")
    if wanted and job is not None and hasattr(job, "settle") and comm.world().rank is not None:
        job.settle()


def _forget_out_of_memory() -> None:
    """The frames of a failed cell are kept for the debugger, but not if they fill the GPU."""
    tasks = this_worker().tasks
    if type(tasks.last_error).__name__ == "OutOfMemoryError":
        tasks.last_error = None
