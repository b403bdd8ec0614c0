"""Lightning's stock DDP strategies on trainers, which are already the processes that they want."""

import warnings
from types import ModuleType
from typing import Any

import torch

from nbdist import comm
from nbdist._torch import comm as private
from nbdist.integrations.jobs import job_of, override
from nbdist.job import Job


def patch(module: ModuleType) -> list[private.Undo]:
    cls = module.DDPStrategy
    return [
        private.patch(cls, "_configure_launcher", _start_no_processes),
        private.patch(cls, "_setup_model", _wrap_in_ddp),
    ]


def patch_fabric(module: ModuleType) -> list[private.Undo]:
    cls = module.DDPStrategy
    return [
        private.patch(cls, "_configure_launcher", _start_no_processes),
        private.patch(cls, "setup_module", _wrap_in_ddp),
    ]


def patch_base(module: ModuleType) -> list[private.Undo]:
    return [override(module.Strategy, "teardown", _teardown, lambda self: self.lightning_module)]


def _teardown(job: Job, stock: Any, strategy: Any) -> None:
    """Lightning's would also move the module and the optimizers' state to the CPU."""
    strategy.precision_plugin.teardown()
    strategy.accelerator.teardown()
    strategy.checkpoint_io.teardown()


def _start_no_processes(original: Any, strategy: Any) -> None:
    """Lightning advises "ddp_notebook", whose forks would share each trainer's connections."""
    if comm.world().interactive:
        strategy._start_method = "popen"  # which starts none where torchrun's variables are set
        # Lightning answers the stop button with sys.exit(), on which IPython gives this advice.
        warnings.filterwarnings("ignore", "To exit: use 'exit'")
    original(strategy)


def _wrap_in_ddp(original: Any, strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Lightning has DDP broadcast the weights on a new stream, and orders that with no other."""
    for job in filter(None, map(job_of, [*args, *kwargs.values()])):
        raise ValueError(
            f"The model belongs to job {job.name!r}, and DDP would reduce its gradients again. "
            "Give Lightning's Trainer strategy=nbdist.LightningStrategy(), or call job.close()."
        )
    device = strategy.root_device
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    wrapped = original(strategy, *args, **kwargs)
    synchronize(device)
    return wrapped
