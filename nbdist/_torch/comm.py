"""The private parts of `torch.distributed` that metering and recovery rest on."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from functools import wraps
from types import FrameType
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

# Cells have no time limit; deadlocks are diagnosed instead.
FOREVER = timedelta(days=365)
Undo = Callable[[], object]
Function = TypeVar("Function", bound=Callable[..., Any])

_KEY = torch._C.DispatchKey.BackendSelect


def untraced(function: Function) -> Function:
    """Keep `torch.compile` out of ``function`` and all that it calls, without importing Dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def patch(owner: Any, name: str, wrapper: Callable[..., Any]) -> Undo:
    """Replace ``owner.name`` by ``wrapper``, which gets the original as its first argument."""
    stored, original = vars(owner)[name], getattr(owner, name)

    @wraps(original)
    @untraced
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, patched)
    return lambda: setattr(owner, name, stored)


# The dispatcher


def argument_names(op: str) -> list[str]:
    """The arguments of the op "namespace::name"; none if this version of PyTorch lacks it."""
    namespace, name = op.split("::")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    return [] if packet is None else [one.name for one in packet.default._schema.arguments]


def interpose(op: str, around: Callable[[Callable[..., Any], list[Any]], Any]) -> Undo:
    """Run ``around(proceed, args)`` in place of every call of ``op``, those from C++ included."""
    namespace, name = op.split("::")
    overload = getattr(getattr(torch.ops, namespace), name).default

    @untraced
    def kernel(keys: Any, *args: Any) -> Any:
        below = keys.remove(_KEY)
        return around(lambda *final: overload.redispatch(below, *final), list(args))

    library = torch.library.Library(namespace, "IMPL")
    library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library._destroy


def unbox_group(boxed: Any) -> dist.ProcessGroup:
    return dist.ProcessGroup.unbox(boxed)


def box_group(group: dist.ProcessGroup) -> Any:
    return group.boxed()


def unbox_work(result: Any) -> Any:
    """The `Work` in what a c10d op returned; None if the backend made none."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return None if boxed is None else dist.Work.unbox(boxed)


def reduction_name(boxed: Any) -> str:
    return dist.ReduceOp.RedOpType(boxed.op()).name.lower()


def source_rank(work: Any) -> int:
    return work._source_rank()


def storage_key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def local_bytes(tensor: Tensor) -> int:
    """What ``tensor``, which may be sparse or a DTensor, takes up in this process."""
    local = getattr(tensor, "_local_tensor", tensor)
    return local._indices().nbytes + local._values().nbytes if local.is_sparse else local.nbytes


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_autograd_engine(frame: FrameType) -> bool:
    """Whether ``frame`` is the last Python frame before the C++ of a backward pass."""
    return frame.f_code.co_name == "_engine_run_backward"


def after_backward(callback: Callable[[], None]) -> None:
    """Run ``callback`` at the end of the running backward pass, before those queued later."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Process groups


def set_default_group(group: dist.ProcessGroup | None) -> None:
    c10d._update_default_pg(group)


def group_count() -> int:
    """How many groups have been made. It names the next, so all trainers must agree on it."""
    return c10d._world.group_count


def set_group_count(count: int) -> None:
    c10d._world.group_count = count


def forget_coalescing() -> None:
    c10d._world.pg_coalesce_state.clear()


def patch_group_creation(wrapper: Callable[..., Any]) -> Undo:
    """``wrapper(create, ranks, name, timeout)`` runs for each new group that this rank is in.

    ``create(store, timeout)`` returns the group, and blocks until its other members do likewise.
    """

    def helper(
        original: Any, size: int, rank: int | None, ranks: list[int], backend: str,
        store: dist.Store, name: str, *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        if not ranks or dist.get_rank() not in ranks:
            return original(size, rank, ranks, backend, store, name, *args, **kwargs)
        results = []

        def create(own_store: dist.Store, timeout: timedelta) -> dist.ProcessGroup:
            options = {**kwargs, "timeout": timeout}
            results.append(original(size, rank, ranks, backend, own_store, name, *args, **options))
            return results[0][0]

        asked = kwargs.get("timeout")
        default = asked in (None, c10d._get_default_timeout(dist.Backend(backend)))
        wrapper(create, ranks, name, FOREVER if default else asked)
        return results[0]

    return patch(c10d, "_new_process_group_helper", helper)


def backends(group: dist.ProcessGroup) -> dict[str, Any]:
    """The group's backend for each type of device."""
    return {device.type: group._get_backend(device) for device in group._device_types}


def set_timeout(backends: Iterable[Any], timeout: timedelta) -> None:
    for backend in backends:
        backend._set_default_timeout(timeout)


def build_group(
    store: dist.Store, rank: int, size: int, name: str, kinds: dict[str, str], timeout: timedelta
) -> dist.ProcessGroup:
    """A group that `torch.distributed` doesn't know, with "gloo" or "nccl" for each device type."""
    group = dist.ProcessGroup(store, rank, size)
    made: dict[str, Any] = {}
    for device, kind in sorted(kinds.items()):
        if kind not in made:
            own = dist.PrefixStore(kind, store)
            if kind == "nccl":
                made[kind] = nccl_backend(own, rank, size, timeout)
            else:
                made[kind] = dist.ProcessGroupGloo(own, rank, size, timeout)
        group._register_backend(torch.device(device), _backend_type(kind), made[kind])
    group._set_default_backend(_backend_type("nccl" if "nccl" in made else "gloo"))
    group._set_group_name(cast(Any, name))
    return group


def _backend_type(kind: str) -> Any:
    return getattr(dist.ProcessGroup.BackendType, kind.upper())


def patch_backend_access(substitute: Callable[[Any], Any]) -> list[Undo]:
    """Send to ``substitute(group)`` the calls that reach a backend without the dispatcher."""

    def forward(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        return original(substitute(group), *args, **kwargs)

    names = ("_get_backend", "_start_coalescing", "_end_coalescing")
    return [patch(dist.ProcessGroup, name, forward) for name in names]


def nccl_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def send_and_receive(backend: Any, ends: Sequence[tuple[int, bool, Tensor]], tag: int) -> Any:
    """Launch (peer, sending, tensor) together. Returns NCCL's one work, or a list of gloo's."""

    def launch() -> list[Any]:
        return [(backend.send if out else backend.recv)([t], peer, tag) for peer, out, t in ends]

    if backend.name() != "nccl":
        return launch()
    backend._start_coalescing()
    try:
        launch()
    finally:  # or this thread's later calls would join the batch, and never start
        work = backend._end_coalescing()
    return work


def all_gather_flat(backend: Any, whole: Tensor, piece: Tensor) -> Any:
    return backend._allgather_base(whole, piece)


def reduce_scatter_flat(backend: Any, piece: Tensor, whole: Tensor) -> Any:
    return backend._reduce_scatter_base(piece, whole)


# DistributedDataParallel


def patch_ddp(built: Callable[[Any], None], forward: Callable[[Any], None]) -> list[Undo]:
    """Call ``built(ddp)`` when it has a new reducer, and ``forward(ddp)`` before each forward."""

    def init(original: Any, ddp: Any, *args: Any, **kwargs: Any) -> None:
        original(ddp, *args, **kwargs)
        built(ddp)

    def pre_forward(original: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(ddp, *args, **kwargs)
        try:
            return original(ddp, *args, **kwargs)
        finally:
            forward(ddp)

    return [
        patch(DistributedDataParallel, "_ddp_init_helper", init),
        patch(DistributedDataParallel, "_pre_forward", pre_forward),
    ]


def ddp_layout_version(ddp: Any) -> bool:
    """Changes when the reducer has rebuilt its buckets."""
    return ddp._has_rebuilt_buckets


def ddp_buckets(ddp: Any) -> list[list[Tensor]]:
    """Each bucket's parameters, in the order of their all-reduces."""
    return [bucket.parameters() for bucket in ddp.reducer._get_zeros_like_grad_buckets()]


def ddp_parameters(ddp: Any) -> list[Tensor]:
    return ddp._build_params_for_reducer()[0]


def renew_reducer(ddp: Any) -> None:
    """Give ``ddp`` a reducer that has seen no iteration.

    Resetting the old one is not enough: an interrupt can fall between two ranks' rebuilding of
    their buckets, or in the iteration from which a static graph is learnt.
    """
    hook_name = ddp._get_ddp_logging_data().get("comm_hook", "")
    ddp.reducer._remove_autograd_hooks()
    del ddp.logger, ddp.reducer
    parameters, sparse = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
    ddp._has_rebuilt_buckets, ddp.require_forward_param_sync = False, True
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
    for builtin in dist.BuiltinCommHookType.__members__.values():
        if hook_name == str(builtin):
            ddp._register_builtin_comm_hook(builtin)


def is_ddp_setup(frame: FrameType) -> bool:
    """Whether ``frame`` is DDP's own, which sends and checks the module's state."""
    paths = ("torch/nn/parallel/distributed.py", "torch/distributed/utils.py")
    return frame.f_code.co_filename.endswith(paths)


def is_c10d_function(frame: FrameType) -> bool:
    return frame.f_code.co_filename == c10d.__file__


def inner_schedulers(scheduler: Any) -> list[Any]:
    return list(getattr(scheduler, "_schedulers", ()))


# FSDP2 and DTensor


def fsdp_traffic(frame: FrameType) -> str | None:
    """The kind of traffic, if ``frame`` is that of FSDP2's all-gather or reduction."""
    kinds = {"foreach_all_gather": "parameter", "foreach_reduce": "gradient"}
    return kinds.get(frame.f_code.co_name) if "fsdp" in frame.f_code.co_filename else None


def dtensor_traffic(frame: FrameType) -> str | None:
    """The kind of traffic, if ``frame`` is DTensor's."""
    if "torch/distributed/tensor/" not in frame.f_code.co_filename:
        return None
    at_module_edge = frame.f_code.co_name in ("_prepare_input_fn", "_prepare_output_fn")
    return "activation" if at_module_edge else "other"


def fsdp_pieces(frame: FrameType) -> list[tuple[str, int]]:
    """In a frame that `fsdp_traffic` knows: each shard's name and length."""
    return [
        (one._param_fqn or one._module_info.param_name, one.padded_sharded_param_size.numel())
        for one in frame.f_locals["fsdp_params"]
    ]


def fsdp_roots() -> Iterator[Any]:
    """The state of each FSDP2 model that has run."""
    module = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_state")
    if module is not None:
        from torch.distributed._composable_state import _module_state_mapping

        states = {id(state): state for ref in _module_state_mapping.values() if (state := ref())}
        yield from (s for s in states.values() if isinstance(s, module.FSDPState) and s._is_root)


def reset_fsdp(root: Any) -> None:
    """Forget a forward or backward pass that was cut short, and go back to the shards."""
    from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

    groups = [group for state in root._state_ctx.all_states for group in _fsdp_groups(state)]
    in_backward_pass = root._state_ctx.post_backward_final_callback_queued
    for group in groups:
        group._all_gather_result = None  # its work may never complete
        for parameter in group.fsdp_params if in_backward_pass else ():
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
    if hasattr(root, "_reset_iter_state"):
        root._reset_iter_state()
        return
    shared = root._comm_ctx  # before PyTorch 2.13
    shared.all_gather_state = shared.reduce_scatter_state = None
    getattr(shared, "reduce_scatter_states", []).clear()
    shared.post_forward_order.clear()
    root._state_ctx.iter_forward_root = None
    root._state_ctx.post_backward_final_callback_queued = False
    for state in root._state_ctx.all_states:
        state._modules_to_run_forward.clear()
        state._training_state = TrainingState.IDLE
    for group in groups:
        group._post_reduce_event = group._all_reduce_state = group._partial_reduce_output = None
        group._post_forward_indices.clear()
        group._training_state = TrainingState.IDLE
        group._to_sharded()


def _fsdp_groups(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None)
    return groups if groups is not None else [g for g in [state._fsdp_param_group] if g]


def clear_dtensor_caches() -> None:
    """Cached layouts hold the first of all equal meshes, and so its groups."""
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import debug

        debug._clear_sharding_prop_cache()
