"""What pulling a sharded model needs to know of DTensor and FSDP2."""

from typing import Any

import torch

_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_HOOK_FLAGS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
_MARKS = ("__composable_api", "_is_fsdp_managed_module", "_fsdp_use_orig_params", "_distribute_")


def split_indices(placement: Any, indices: torch.Tensor, parts: int) -> list[torch.Tensor]:
    """How a sharding placement, strided or not, deals out the ``indices`` of its dim."""
    along = indices.view([1] * placement.dim + [-1])
    pieces, _ = placement._split_tensor(along, parts, with_padding=False)
    return [piece.reshape(-1) for piece in pieces]


def undistributed_state(module: torch.nn.Module) -> dict[str, Any] | None:
    """A module's state without what FSDP2 and tensor parallelism add; None if there is none."""
    own = vars(module)
    hooks = {
        key
        for table in _HOOK_TABLES
        for key, hook in own.get(table, {}).items()
        if _is_distributed(hook)
    }
    marks = {name for name in own if name.startswith(_MARKS)}
    if not hooks and not marks:
        return None
    state = {name: value for name, value in module.__getstate__().items() if name not in marks}
    for table in state.keys() & {*_HOOK_TABLES, *_HOOK_FLAGS}:
        kept = (item for item in state[table].items() if item[0] not in hooks)
        state[table] = type(state[table])(kept)
    return state


def _is_distributed(hook: Any) -> bool:
    for wrapped in ("hook", "func"):  # torch's _WrappedHook, and functools.partial
        hook = getattr(hook, wrapped, hook)
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.")
