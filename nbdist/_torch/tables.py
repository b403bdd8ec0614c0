"""Private PyTorch APIs that dynamic tables use."""

from torch.nn.parallel import DistributedDataParallel


def inside_ddp() -> bool:
    """Whether this is the forward of a `DistributedDataParallel` with several processes."""
    ddp = DistributedDataParallel._get_active_ddp_module()
    return ddp is not None and ddp.process_group.size() > 1
