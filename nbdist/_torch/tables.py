"""Private PyTorch APIs that dynamic tables use."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel


def inside_ddp() -> bool:
    """Whether this is the forward of a `DistributedDataParallel` with several processes."""
    ddp = DistributedDataParallel._get_active_ddp_module()
    return ddp is not None and ddp.process_group.size() > 1


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs hooks of its own."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)
