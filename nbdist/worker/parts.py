"""The parts of this worker process that the notebook's requests act on."""

from typing import TYPE_CHECKING

from nbdist import runtime

if TYPE_CHECKING:
    from nbdist.worker.shell import ZMQInteractiveShell
    from nbdist.worker.tasks import Tasks


class WorkerParts:
    """Filled in when the worker boots."""

    tasks: "Tasks"
    shell: "ZMQInteractiveShell"


def this_worker() -> WorkerParts:
    return runtime.state(WorkerParts)
