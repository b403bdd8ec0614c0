"""Distributed PyTorch training from a Jupyter notebook.

Public names load on first use, so that ``import nbdist`` does not import torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_PUBLIC = {
    "plan": ("Plan", "PlanError"),
    "traffic": ("Traffic",),
    "traffic.profile": ("Profile",),
    "job": ("Job", "ResumeError", "distribute"),
    "ps.tables": (
        "DynamicEmbedding",
        "DynamicEmbeddingBag",
        "DynamicEmbeddingCollection",
        "TableFullError",
        "hash_strings",
    ),
    "job.script": ("init",),
    "checkpoint": ("CheckpointError",),
    "cluster": ("BusyError", "Cluster", "ClusterError", "Run", "WorkerError", "current"),
    "plan.tiles": ("plot_layout",),
    "planner": ("Explanation", "Hardware", "Search", "autoplan", "explain", "search"),
    "integrations.trainer": ("distribute_trainer",),
    "integrations.lightning_strategy": ("LightningStrategy",),
    "ps.remote": ("RemoteModule",),
    "ui.editor": ("PlacementEditor",),
    "ui.traffic_view": ("TrafficView",),
}
_SUBMODULES = {"comm": "comm", "job": "job", "presets": "planner.presets", "spmd": "spmd"}
_HOME = {name: module for module, names in _PUBLIC.items() for name in names}

# `from nbdist import *` must work without Lightning, which that class derives from.
__all__ = sorted({*_HOME, "presets"} - {"LightningStrategy"})


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"nbdist.{_SUBMODULES[name]}")
    if name not in _HOME:
        raise AttributeError(f"module 'nbdist' has no attribute {name!r}")
    return getattr(import_module(f"nbdist.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    """Register the magics; this is what ``%load_ext nbdist`` calls."""
    import_module("nbdist.ui.magics").register(shell)
