"""The trainers' default process group, and scripts that make and destroy it themselves.

``destroy_process_group()`` only hides the group, and ``init_process_group()`` or the next cell
brings it back. So nothing listens on a public port, and earlier models keep working.
"""

import inspect
import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d

from nbdist._torch import comm as private
from nbdist.comm.communicator import CONNECT_TIMEOUT
from nbdist.compat import user_groups
from nbdist.runtime import state
from nbdist.runtime.membership import World, world

_GLOO_AND_NCCL = "cpu:gloo,cuda:nccl"


class _DefaultGroup:
    group: dist.ProcessGroup | None = None


def join(here: World) -> None:
    own = state(_DefaultGroup)
    assert here.rank is not None
    rank, size = here.rank, len(here.trainers)
    backend = _GLOO_AND_NCCL if here.nccl else "gloo"

    def build(store: dist.Store, timeout: timedelta) -> dist.ProcessGroup:
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        assert dist.group.WORLD is not None
        return dist.group.WORLD

    if not here.interactive:
        if not dist.is_initialized():
            own.group = build(dist.PrefixStore("nbdist/default", here.store), here.timeout)
        return
    # The last tells Lightning that a launcher has started the processes, as torchrun does.
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), TORCHELASTIC_RUN_ID="nbdist")
    if here.epoch == 0:
        set_local_rank()
        own.group = user_groups.create(build, range(size), "default", private.FOREVER)
        return
    os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
    try:
        own.group = build(dist.HashStore(), CONNECT_TIMEOUT)
    finally:
        del os.environ["TORCH_GLOO_LAZY_INIT"]
    user_groups.adopt_unconnected(own.group)


def set_local_rank() -> None:
    here = world()
    neighbours = [name for name in here.trainers if here.same_host(name)]
    position = neighbours.index(here.name)
    os.environ.update(LOCAL_RANK=str(position), LOCAL_WORLD_SIZE=str(len(neighbours)))
    earlier = here.trainers[: here.trainers.index(neighbours[0])]
    os.environ["GROUP_RANK"] = str(len({here.card(name)["host"] for name in earlier}))


def restore() -> None:
    if (group := state(_DefaultGroup).group) is not None and not dist.is_initialized():
        private.set_default_group(group)


def leave() -> None:
    own, state(_DefaultGroup).group = state(_DefaultGroup).group, None
    if own is not None and dist.group.WORLD is own:
        dist.destroy_process_group()


def patch() -> list[private.Undo]:
    """Returns what undoes it. A default group that the user made before is left to the user."""
    if state(_DefaultGroup).group is None:
        return []
    return [
        restore,
        private.patch(dist, "get_backend", _get_backend),
        private.patch(dist, "init_process_group", _init),
        private.patch(distributed_c10d, "init_process_group", _init),
        private.patch(device_mesh, "init_process_group", _init),
        private.patch(dist, "destroy_process_group", _destroy),
        private.patch(distributed_c10d, "destroy_process_group", _destroy),
    ]


def _get_backend(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Scripts compare it with "nccl", though a group here carries CPU tensors as well."""
    name = original(*args, **kwargs)
    return dist.Backend.NCCL if name == _GLOO_AND_NCCL else name


def _init(original: Any, *args: Any, **kwargs: Any) -> None:
    given, here = inspect.signature(original).bind(*args, **kwargs).arguments, world()
    for name, actual in (("world_size", len(here.trainers)), ("rank", here.rank)):
        if given.get(name, -1) not in (-1, actual):
            raise ValueError(
                f"init_process_group got {name}={given[name]}, but on {here.name} it is {actual}. "
                f"Leave {name} out, or use the variable of that name."
            )
    asked = {part.split(":")[-1] for part in str(given.get("backend") or "gloo").lower().split(",")}
    if missing := asked - {"gloo", "undefined", *(["nccl"] if here.nccl else [])}:
        why = "each trainer needs a GPU of its own" if "nccl" in missing else "it uses gloo or NCCL"
        raise ValueError(
            f"This cluster has no {min(missing)!r} backend: {why}. Leave the backend out, and "
            "init_process_group takes the one that suits the trainers' devices."
        )
    restore()


def _destroy(original: Any, group: Any = None) -> None:
    if group is None or group is state(_DefaultGroup).group:
        private.set_default_group(None)
        return
    if isinstance(group, dist.ProcessGroup):
        user_groups.forget(group)
    original(group)
