"""Checkpoints that load under any plan, in the format of `torch.distributed.checkpoint`."""

from nbdist.checkpoint.background import Checkpointer
from nbdist.checkpoint.folder import CheckpointError
from nbdist.checkpoint.loading import Checkpoint

__all__ = ["Checkpoint", "CheckpointError", "Checkpointer"]
