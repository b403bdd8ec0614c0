"""Checkpoints that load under any plan, in the format of `torch.distributed.checkpoint`."""

from nbdist.job.checkpoint.background import autosave, begin, finish, save
from nbdist.job.checkpoint.folder import CheckpointError
from nbdist.job.checkpoint.loading import Checkpoint, load

__all__ = ["Checkpoint", "CheckpointError", "autosave", "begin", "finish", "load", "save"]
