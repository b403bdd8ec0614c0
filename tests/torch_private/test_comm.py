"""What needs several ranks (gloo's routes, recovery of DDP and FSDP2) is in tests/comm."""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbdist._torch import comm as private
from nbdist.compat.calls import READERS


@pytest.fixture
def alone(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_every_c10d_op_that_takes_a_group_is_interposed():
    names = [op for op in torch._C._dispatch_get_all_op_names() if op.startswith("c10d::")]
    grouped = {op[6:] for op in names if "process_group" in private.argument_names(op)}
    assert "allreduce_" in grouped and grouped <= set(READERS)


def test_the_interposer_can_send_a_call_to_another_group(alone):
    kinds = {device: one.name() for device, one in private.backends(alone).items()}
    other = private.build_group(dist.HashStore(), 0, 1, "other", kinds, private.FOREVER)
    private.set_timeout(private.backends(other).values(), timedelta(seconds=5))
    seen = []

    def around(proceed, args):
        seen.extend([private.unbox_group(args[1]), private.reduction_name(args[2])])
        result = proceed(args[0], private.box_group(other), *args[2:])
        seen.append(private.unbox_work(result))
        return result

    undo = private.interpose("c10d::allreduce_", around)
    try:
        work = dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX, async_op=True)
    finally:
        undo()
    dist.all_reduce(torch.ones(1))
    assert seen == [alone, "max", work] and work.wait()
    assert other._get_sequence_number_for_group() == 1


def test_the_default_group_can_be_hidden_and_new_ones_watched(alone):
    private.set_default_group(None)
    assert not dist.is_initialized()
    private.set_default_group(alone)
    private.set_group_count(7)
    seen = []

    def wrapper(create, ranks, name, timeout):
        seen.append((ranks, name, timeout))
        create(dist.HashStore(), timeout)

    undo = private.patch_group_creation(wrapper)
    try:
        dist.new_group([0])
    finally:
        undo()
    assert seen == [([0], "7", private.FOREVER)] and private.group_count() == 8


def test_a_timed_wait_leaves_a_collective_on_gloo_running(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    store, tensors = dist.HashStore(), [torch.ones(1), torch.ones(1)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda rank: dist.ProcessGroupGloo(store, rank, 2), (0, 1))
    work = first.allreduce([tensors[0]])
    with pytest.raises(RuntimeError, match="timed out"):
        work.wait(timedelta(milliseconds=5))
    assert not work.is_completed()
    second.allreduce([tensors[1]]).wait()
    assert work.wait() and tensors[0].item() == 2
    batches = [
        private.send_and_receive(gloo, [(1 - rank, rank == 0, torch.ones(1))], 7)
        for rank, gloo in enumerate((first, second))
    ]
    assert [one.wait() for batch in batches for one in batch] == [True, True]


def test_the_frames_that_launch_collectives_are_known(alone):
    """FSDP2's and DTensor's need several ranks: tests/comm/test_meter.py finds their labels."""
    callers = []

    def around(proceed, args):
        callers.append(sys._getframe(1).f_back)
        return proceed(*args)

    undo = [private.interpose(f"c10d::{op}", around) for op in ("allreduce_", "broadcast_")]
    try:
        ddp = DistributedDataParallel(torch.nn.Linear(2, 2))
        assert private.is_ddp_setup(callers[-1])
        ddp(torch.ones(2)).sum().backward()
        assert private.is_autograd_engine(callers[-1])
        dist.all_reduce(torch.ones(1))
        assert private.is_c10d_function(callers[-1]) and not private.is_ddp_setup(callers[-1])
    finally:
        for one in undo:
            one()


def test_callbacks_run_at_the_end_of_backward():
    tensor, seen = torch.ones(1, requires_grad=True), []
    tensor.register_hook(
        lambda _: private.after_backward(lambda: seen.append(private.in_backward()))
    )
    tensor.sum().backward()
    assert seen == [True] and not private.in_backward()


def test_a_renewed_reducer_keeps_its_hook_and_forgets_the_iteration(alone):
    ddp = DistributedDataParallel(torch.nn.Linear(2, 2))
    ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    assert {id(p) for [*bucket] in private.ddp_buckets(ddp) for p in bucket} == set(
        map(id, ddp.parameters())
    )
    inputs = torch.full((1, 2), 1 / 3)
    ddp(inputs).sum().backward(inputs=[ddp.module.bias])  # leaves the reducer waiting
    private.renew_reducer(ddp)
    ddp(inputs).sum().backward()
    assert torch.equal(ddp.module.weight.grad[0], inputs[0].half().float())


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this build of PyTorch has no NCCL")
def test_nccl_has_the_private_names_in_use():
    names = "_start_coalescing _end_coalescing _allgather_base _reduce_scatter_base"
    assert [name for name in names.split() if not hasattr(dist.ProcessGroupNCCL, name)] == []
    assert isinstance(dist.ProcessGroupNCCL.Options()._timeout, timedelta)


def test_compile_leaves_untraced_functions_alone():
    def compiling(tensor):
        return tensor + torch.compiler.is_compiling()

    @private.untraced
    def outer(tensor):
        return compiling(tensor)

    @torch.compile(backend="eager")
    def run(function, tensor):
        return torch._dynamo.disable(lambda: function(tensor), recursive=False)()

    assert (run(outer, torch.zeros(1)).item(), run(compiling, torch.zeros(1)).item()) == (0, 1)
