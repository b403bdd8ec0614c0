"""Things that real training code does, each of which must give DDP's result or raise."""

from tests.job.catalogue import gradients, modules, optimizers, parameters, recipes  # noqa: F401
from tests.job.catalogue.uses import USES

__all__ = ["USES"]
