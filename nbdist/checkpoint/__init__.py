"""Checkpoints that load under any plan, in the format of `torch.distributed.checkpoint`."""

from nbdist.checkpoint.background import autosave, begin, finish, save
from nbdist.checkpoint.folder import CheckpointError
from nbdist.checkpoint.loading import Checkpoint, load

__all__ = ["Checkpoint", "CheckpointError", "autosave", "begin", "finish", "load", "save"]
