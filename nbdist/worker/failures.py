"""Turning an exception into a report that shows the user's code rather than our plumbing."""

import bdb
import os
import re
import sys
import traceback

from nbdist import comm
from nbdist.plan import PlanError
from nbdist.worker.messages import Failure

_PEER_GONE = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")


def folders_of(*packages: str) -> tuple[str, ...]:
    """What the paths of these packages' files start with. They have been imported."""
    return tuple(os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in packages)


def describe(error: BaseException, interrupted: bool = False) -> Failure:
    """Report ``error``; ``interrupted`` says that the notebook has asked this task to stop."""
    report = traceback.TracebackException.from_exception(error)
    plumbing = folders_of("nbdist.worker", "IPython")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(plumbing)]
    secondary = (
        interrupted
        or comm.aborted()
        or isinstance(error, comm.Aborted | bdb.BdbQuit)
        or (isinstance(error, RuntimeError) and _PEER_GONE.search(str(report)) is not None)
    )
    kind = "PlanError" if isinstance(error, PlanError) else type(error).__name__
    text = "".join(report.format()).rstrip()
    if "CUDA error" in str(report) and "out of memory" not in str(report):
        text += (
            "\nA CUDA error can leave a worker unable to use its GPU. If later cells fail too, "
            f"replace it: %dist_restart --on {comm.world().name}."
        )
    return Failure(kind, str(report), text, secondary)
