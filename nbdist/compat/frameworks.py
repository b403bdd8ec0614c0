"""Patches a training framework when it is imported, so that nbdist never imports one itself."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# Each function takes the module, and returns what undoes its patches.
_PATCHES = {
    "accelerate.accelerator": "nbdist.integrations.accelerator:patch",
    "peft.tuners.lora.layer": "nbdist.compat.meta_history:patch_lora",
    "transformers.modeling_utils": "nbdist.compat.meta_history:patch_transformers",
    "transformers.trainer": "nbdist.integrations.trainer:patch",
    "transformers.trainer_seq2seq": "nbdist.integrations.trainer:patch_seq2seq",
    "lightning.fabric.strategies.ddp": "nbdist.integrations.lightning_ddp:patch_fabric",
    "lightning.pytorch.strategies.ddp": "nbdist.integrations.lightning_ddp:patch",
    "lightning.pytorch.strategies.strategy": "nbdist.integrations.lightning_ddp:patch_base",
    "pytorch_lightning.strategies.ddp": "nbdist.integrations.lightning_ddp:patch",
    "pytorch_lightning.strategies.strategy": "nbdist.integrations.lightning_ddp:patch_base",
}


class _PatchingFinder(MetaPathFinder):
    def __init__(self, patch: Callable[[ModuleType], None]) -> None:
        self._patch = patch

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _PATCHES else None
        if spec is not None:
            loader: Any = spec.loader  # each spec has its own
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._patch(module)

            loader.exec_module = exec_module
        return spec


def install() -> Callable[[], None]:
    """Returns what undoes it."""
    undoing = ExitStack()

    def patch(module: ModuleType) -> None:
        for undo in resolve_name(_PATCHES[module.__name__])(module):
            undoing.callback(undo)

    for name in _PATCHES.keys() & sys.modules.keys():
        patch(sys.modules[name])
    sys.meta_path.insert(0, finder := _PatchingFinder(patch))
    undoing.callback(sys.meta_path.remove, finder)
    return undoing.close
