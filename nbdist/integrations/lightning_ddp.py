"""Lightning's stock DDP strategies on trainers, which are already the processes that they want."""

import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from nbdist import comm
from nbdist._torch import comm as private
from nbdist.integrations.jobs import override
from nbdist.job import Job


def patch(module: ModuleType) -> list[private.Undo]:
    refusal = override(module.DDPStrategy, "configure_ddp", _refuse, lambda self: self.model)
    return [refusal, *patch_launcher(module)]


def patch_launcher(module: ModuleType) -> list[private.Undo]:
    return [private.patch(module.DDPStrategy, "_configure_launcher", _start_no_processes)]


def _start_no_processes(original: Any, strategy: Any) -> None:
    """Lightning advises "ddp_notebook", whose forks would share each trainer's connections."""
    if comm.world().interactive:
        strategy._start_method = "popen"  # which starts none where torchrun's variables are set
        # Lightning answers the stop button with sys.exit(), on which IPython gives this advice.
        warnings.filterwarnings("ignore", "To exit: use 'exit'")
    original(strategy)


def _refuse(job: Job, stock: Callable[..., Any], strategy: Any) -> NoReturn:
    raise ValueError(
        f"The model belongs to job {job.name!r}, and DDP would reduce its gradients again. Pass "
        "strategy=nbdist.LightningStrategy(), or call job.close() first."
    )
