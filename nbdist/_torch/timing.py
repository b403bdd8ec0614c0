"""Private parts of autograd and of the profiler, by which steps are timed and transfers named."""

from collections.abc import Callable
from typing import Any

import torch

from nbdist._torch.autograd import in_backward
from nbdist._torch.comm import Undo, patch

profiling = torch._C._autograd._profiler_enabled
"""Whether `torch.profiler` records this thread."""

profiler_range: Any = torch._C._profiler._RecordFunctionFast
"""Like `record_function`, which is an op, and would so be seen by modes that record ops."""


def around_backward(begins: Callable[[], None], ends: Callable[[], None]) -> Undo:
    """Call these around each outermost ``backward`` or ``autograd.grad``."""

    def run(original: Any, *args: Any, **kwargs: Any) -> Any:
        if in_backward():
            return original(*args, **kwargs)
        begins()
        result = original(*args, **kwargs)
        ends()
        return result

    return patch(torch.autograd, "_engine_run_backward", run)
