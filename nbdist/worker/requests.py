"""The functions that the notebook asks a worker to run. Importing them does not load torch."""

import gc
from pickle import PicklingError
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import nbdist
from nbdist import comm
from nbdist.rpc.serializer import Packed
from nbdist.runtime.boundary import Position
from nbdist.worker import names
from nbdist.worker.names import Shipment
from nbdist.worker.parts import this_worker

if TYPE_CHECKING:
    import nbdist.job  # a worker has imported this and nbdist.ps when it boots
    import nbdist.ps
    from nbdist.plan import JobInfo, Plan
    from nbdist.planner.study import Study
    from nbdist.traffic.report import Report
    from nbdist.worker.results import ResultPacker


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
        packed = _packer().pack(function(*args, **kwargs))
    _settle(settle)
    return packed


def call_packed(packed: Packed) -> Packed:
    """Serve `Cluster.ask` and `Cluster.at_boundary`, whose users may write "module:function"."""
    function, args = packed.load("visit")
    return _packer().pack(
        (resolve_name(function) if isinstance(function, str) else function)(*args)
    )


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
        packer = _packer(root)
        try:
            packed = packer.pack(value)
        except (TypeError, AttributeError, PicklingError) as error:
            raise TypeError(f"`{expression}` can't be sent to the notebook: {error}") from None
        is_root = root in (None, -1, comm.world().rank)
        parcel = packed if is_root else None, packer.packed_shards()
    _settle(settle)
    return parcel


def synchronize() -> None:
    import torch

    if comm.world().device.type == "cuda":
        torch.cuda.synchronize()


def recover(epoch: int, replaced: frozenset[str], dead: frozenset[str]) -> None:
    comm.recover(epoch, replaced, dead)


def abort() -> None:
    comm.abort()


def traffic(cursors: dict[str, tuple[str, int]] | None = None) -> "Report":
    return comm.meter.report(cursors)


def reset_traffic() -> None:
    comm.meter.reset()


def aftermath(worker: str) -> str:
    """What the death of ``worker`` has done to the jobs, in whole sentences."""
    held = nbdist.ps.held_by(worker)
    return nbdist.job.advice() or (held and f"It held {held}.")


def keeper_of(name: str) -> str | None:
    return nbdist.job.keeper_of(name)


def save_kept(name: str, folder: str, variables: list[str]) -> None:
    namespace = names.namespace()
    if absent := [variable for variable in variables if variable not in namespace]:
        raise nbdist.CheckpointError(f"{comm.world().name} has no variable named {absent[0]!r}.")
    nbdist.job.save_kept(name, folder, {variable: namespace[variable] for variable in variables})


def job_names() -> list[str]:
    return nbdist.job.names()


def describe_job(name: str) -> "JobInfo":
    return nbdist.job.describe(name)


def job_logs(name: str) -> dict[str, tuple[list[int], list[float]]]:
    return nbdist.job.logs(name)


def apply_plan(name: str, plan: "Plan | None") -> None:
    nbdist.job.apply_plan(name, plan)


def study_job(name: str) -> "Study | None":
    from nbdist import planner

    return planner.study_job(name)


def begin_save(name: str, folder: str, variables: list[str]) -> None:
    nbdist.job.find(name).checkpointer.begin(folder, variables)


def finish_save(name: str) -> None:
    nbdist.job.find(name).checkpointer.finish()


def _packer(root: int | None = None) -> "ResultPacker":
    from nbdist.worker.results import ResultPacker

    return ResultPacker(root)


def _settle(wanted: bool) -> None:
    """Serve the trainers that still read sharded parameters."""
    if wanted and comm.world().rank is not None:
        nbdist.job.settle()


def _forget_out_of_memory() -> None:
    """The frames of a failed cell are kept for the debugger, but not if they fill the GPU."""
    tasks = this_worker().tasks
    if type(tasks.last_error).__name__ == "OutOfMemoryError":
        tasks.last_error = None
        gc.collect()  # the error is in a cycle with its traceback's frames
