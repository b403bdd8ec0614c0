"""Looking into a worker: its status, completions, the debugger and widgets."""

import linecache
import os
import re
import sys
from types import ModuleType, TracebackType
from typing import Any

import psutil

from nbdist import comm
from nbdist.runtime import snapshots
from nbdist.runtime.frames import main_stack
from nbdist.worker.parts import this_worker


def status() -> dict[str, Any]:
    """Memory, and what the main thread is doing."""
    import torch

    tasks, device = this_worker().tasks, comm.world().device
    on_gpu = device.type == "cuda" and torch.cuda.is_initialized()
    return {
        "memory": psutil.Process().memory_info().rss,
        "gpu_memory": torch.cuda.memory_reserved(device) if on_gpu else None,
        "waits": "waits for input" if tasks.prompting else str(comm.wait_state()),
        "line": _current_line() if tasks.busy else "",
    }


def _current_line() -> str:
    """The innermost line that comes from a cell; failing that, the innermost of all."""
    if not (stack := main_stack()):
        return ""
    frame = next((one for one in stack if _is_cell(one.f_code.co_filename)), None)
    found = frame or stack[0]
    path, number = found.f_code.co_filename, found.f_lineno or 0
    where = f"line {number}" if frame else f"{os.path.basename(path)}, line {number}"
    return f"{where}: {linecache.getline(path, number).strip()}"


def _is_cell(path: str) -> bool:
    entry = linecache.cache.get(path, ())
    return len(entry) == 4 and entry[1] is None and not path.startswith("<eval_with_key")


def complete(line: str, cursor: int) -> tuple[str, list[str]]:
    shell = this_worker().shell
    with snapshots.borrow_tensors() as borrowed:
        if not borrowed:  # follow no attribute or index that may lead to a live tensor
            line = re.findall(r"[\w.]*$", line[:cursor])[0]
            first, *rest = line.split(".")
            if not first or (rest[1:] and not isinstance(shell.user_ns.get(first), ModuleType)):
                return "", []
            cursor = len(line)
        text, matches = shell.complete("", line, cursor)
    return text, list(matches)


def _debugger() -> Any:
    import pdb

    from IPython.core.debugger import InterruptiblePdb

    class Debugger(InterruptiblePdb):
        def interaction(self, frame: Any, traceback: Any) -> None:
            """IPython's would swallow an interrupt, and the cell could then not be stopped."""
            if this_worker().tasks.interrupted:
                raise KeyboardInterrupt
            pdb.Pdb.interaction(self, frame, traceback)

        def message(self, msg: str, *args: Any, **kwargs: Any) -> None:
            if msg != "--KeyboardInterrupt--":  # the notebook says why a cell was stopped
                super().message(msg, *args, **kwargs)

    debugger: Any = Debugger()
    debugger.nosigint = True  # or, after `continue`, the stop button would reopen it
    return debugger


def set_trace(*_: object, **__: object) -> None:
    """What ``breakpoint()`` calls."""
    _debugger().set_trace(sys._getframe(1))


def post_mortem() -> None:
    error = this_worker().tasks.last_error
    if error is None or (whole := error.__traceback__) is None:
        print("This worker has no failed cell to debug.")
        return
    from_cell: TracebackType | None = whole
    while from_cell and not _is_cell(from_cell.tb_frame.f_code.co_filename):
        from_cell = from_cell.tb_next
    traceback, debugger = from_cell or whole, _debugger()
    debugger.reset()
    debugger.botframe = traceback.tb_frame
    debugger.interaction(None, traceback)


def to_widget(message: dict[str, Any]) -> None:
    """Deliver what the browser has sent to a widget."""
    from comm import get_comm_manager

    get_comm_manager().comm_msg(None, "", message)  # type: ignore[arg-type]
