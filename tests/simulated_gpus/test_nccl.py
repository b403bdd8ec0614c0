"""The stand-in for NCCL: its results, its streams, its communicators and its failures."""

import contextlib
import os
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.gpu.syncs import host_syncs
from tests.simulated_gpus.activity import recording


def ones(count=2):
    return torch.ones(count, device="cuda")


def backend(connect=True, blocking=1, timeout=timedelta(minutes=1)):
    """A new ProcessGroupNCCL of both ranks."""
    name = [uuid.uuid4().hex]
    dist.broadcast_object_list(name, device="cpu")
    store = dist.PrefixStore(name[0], dist.group.WORLD.get_group_store())
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking, options._timeout = blocking, timeout
    made = dist.ProcessGroupNCCL(store, dist.get_rank(), 2, options)
    if connect:
        made.eager_connect_single_device(torch.device("cuda", torch.cuda.current_device()))
    return made


def meet_on_host():
    dist.all_reduce(torch.zeros(1))


def every_collective(rank, device):
    def data(*size):
        return torch.rand(*size, generator=generator).to(device)

    generator, results = torch.Generator().manual_seed(rank), []
    for op in "SUM", "AVG", "PRODUCT", "MIN", "MAX":
        results.append(data(3))
        dist.all_reduce(results[-1], getattr(dist.ReduceOp, op))
    results += [data(3), data(3), data(6), data(3), data(2 + 2 * rank, 2), data(3)]
    broadcast, reduced, gathered, scattered, exchanged, dealt = results[-6:]
    dist.broadcast(broadcast, 1)
    dist.reduce(reduced if rank else reduced.clone(), 1)
    dist.all_gather_into_tensor(gathered, data(3))
    dist.reduce_scatter_tensor(scattered, data(6))
    dist.all_to_all_single(exchanged, data(3, 2), [1 + rank] * 2, [1, 2])
    dist.scatter(dealt, None if rank else [data(3), data(3)], 0)
    results += [data(3) for _ in range(5)]
    dist.all_gather(results[-2:], data(3))
    dist.gather(data(3), results[-4:-2] if rank else None, 1)
    dist.reduce_scatter(results[-5], [data(3), data(3)])
    return results


def test_collectives_match_gloo(on_ranks):
    def compare(rank):
        expected = every_collective(rank, "cpu")
        torch.testing.assert_close(every_collective(rank, "cuda"), expected, check_device=False)

    on_ranks(compare)


def test_parts_may_be_uneven(on_ranks):
    def run(rank):
        whole, part = torch.zeros(3, device="cuda"), ones(1 + rank) * (1 + rank)
        dist.all_gather(list(whole.split([1, 2])), part)
        dist.reduce_scatter(part, list(whole.split([1, 2])))
        return whole.tolist(), part.tolist()

    assert on_ranks(run) == [([1, 2, 2], [2]), ([1, 2, 2], [4, 4])]


def test_waiting_orders_the_stream_and_not_the_host(on_ranks):
    def run(rank):
        nccl, x = backend(), ones()
        if rank == 1:
            meet_on_host()
        with host_syncs() as syncs:
            work = nccl.allreduce([x])
            work.wait()
            total = (x * 2).sum()
        if rank == 0:
            assert not work.is_completed() and not torch.cuda.current_stream().query()
            meet_on_host()
        assert total.item() == 8 and work.is_completed() and not syncs

    on_ranks(run)


def test_a_result_that_nobody_waited_for_is_a_race(on_ranks):
    def run(rank):
        x = ones()
        work = dist.all_reduce(x, async_op=True)
        with pytest.raises(RuntimeError, match=r"stream race.*NCCL's all_reduce writes"):
            x.sum()
        work.wait()
        assert dist.all_reduce(x) is None  # on the caller's stream
        assert x.tolist() == [4, 4]

    on_ranks(run)


def test_inputs_are_kept_until_the_wait(on_ranks):
    def run(rank):
        part, before = ones(128), torch.cuda.memory_allocated()
        work = dist.reduce_scatter_tensor(part, ones(256), async_op=True)
        assert torch.cuda.memory_allocated() == before + 1024
        work.wait()
        assert torch.cuda.memory_allocated() == before

    on_ranks(run)


@pytest.mark.parametrize("how", ["lone", "lone, eager", "coalesced", "grouped"])
def test_only_a_lone_send_makes_a_communicator_for_its_pair(on_ranks, how):
    def run(rank):
        with recording() as did:
            nccl, sent, got = backend(connect=how == "lone, eager"), ones() * rank, ones()
            calls = [lambda: nccl.send([sent], 1 - rank, 0), lambda: nccl.recv([got], 1 - rank, 0)]
            if how == "coalesced":
                nccl._start_coalescing()
                for call in calls:
                    call()
                nccl._end_coalescing().wait()
            elif how == "grouped":
                nccl._group_start()
                for call in calls:
                    call()
                nccl._group_end()
                torch.cuda.synchronize()
            else:
                for call in calls[:: 1 - 2 * rank]:
                    call().wait()
        assert got.tolist() == [1 - rank] * 2
        assert [one.for_pair for one in did.communicators] == [how == "lone"]
        number = did.communicators[0].number
        assert sorted(did.collectives) == [("recv", number, 8), ("send", number, 8)]

    on_ranks(run)


def test_a_group_of_calls_belongs_to_its_thread(on_ranks):
    def run(rank):
        nccl, x = backend(), ones()
        nccl._group_start()
        with recording() as did:
            nccl.allreduce([ones()])
            other = threading.Thread(target=lambda: nccl.broadcast([x]).wait())
            other.start()
            other.join()
        nccl._group_end()
        torch.cuda.synchronize()
        assert [one.name for one in did.collectives] == ["broadcast"]
        with pytest.raises(dist.DistBackendError, match="not in a group call"):
            nccl._group_end()

    on_ranks(run)


def test_an_abort_releases_a_host_that_waits_for_a_missing_peer(on_ranks):
    def run(rank):
        nccl, x = backend(), ones()
        if rank == 0:
            nccl.allreduce([x]).wait()
            threading.Timer(0.1, nccl.abort).start()
            assert x.isnan().all().item()
            with pytest.raises(dist.DistBackendError, match="aborted"):
                nccl.allreduce([x])

    on_ranks(run)


def test_one_abort_waits_behind_another_communicators_kernel(on_ranks):
    def run(rank):
        first, second = backend(), backend()
        if rank == 0:
            works = [nccl.allreduce([ones()]) for nccl in (first, second)]
            aborting = threading.Thread(target=first.abort)
            aborting.start()
            aborting.join(0.3)
            assert aborting.is_alive()
            second.abort()
            aborting.join()
            assert all(work.is_completed() for work in works)

    on_ranks(run)


@pytest.mark.parametrize("blocking", [0, 1])
def test_only_a_non_blocking_connect_can_be_aborted(on_ranks, blocking):
    def run(rank):
        nccl = backend(connect=False, blocking=blocking)
        if rank == 1:
            meet_on_host()
            nccl.eager_connect_single_device(torch.device("cuda", 1))
            return
        with ThreadPoolExecutor(1) as pool:
            call = pool.submit(nccl.allreduce, [ones()])
            while not nccl._is_initialized():
                time.sleep(0.01)
            nccl.abort()
            assert bool(wait([call], 0.3 if blocking else 30).done) != blocking
            meet_on_host()
        assert blocking or isinstance(call.exception(), dist.DistBackendError)

    on_ranks(run)


def test_the_watchdog_and_a_timed_wait_give_up(on_ranks):
    def run(rank):
        with mock.patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING="2"):
            nccl, x = backend(timeout=timedelta(seconds=1)), ones()
        if rank == 0:
            work = nccl.allreduce([x])
            with pytest.raises(dist.DistBackendError, match="timing out"):
                work.wait(timedelta(milliseconds=1))
            assert x.isnan().all()

    on_ranks(run)


def test_ranks_share_a_gpu_only_with_different_host_ids(on_ranks):
    def run(rank):
        with torch.cuda.device(0):
            with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
                backend()
            with mock.patch.dict(os.environ, NCCL_HOSTID=str(rank)):
                nccl, x = backend(), ones()
            nccl.allreduce([x]).wait()
            assert x.tolist() == [2, 2]

    on_ranks(run)


@pytest.mark.parametrize("on_one_stream", [False, True])
def test_launches_in_different_orders_raise(on_ranks, on_one_stream):
    def launch(backends, tensors):
        for nccl, x in zip(backends, tensors, strict=True):
            work = nccl.allreduce([x])
            if on_one_stream:  # then different orders are a deadlock
                work.wait()
        torch.cuda.synchronize()

    def run(rank):
        backends, tensors = [backend(), backend()], [ones(), ones()]
        launch(backends, tensors)
        with pytest.raises(RuntimeError, match="different orders"):
            launch(backends[:: 1 - 2 * rank], tensors)
        meet_on_host()
        with ThreadPoolExecutor(2) as pool:
            pool.map(dist.ProcessGroupNCCL.abort, backends)

    on_ranks(run)


MISMATCHES = {
    "size": lambda nccl, rank: nccl.allreduce([ones(2 + rank)]),
    "dtype": lambda nccl, rank: nccl.allreduce([ones().int() if rank else ones()]),
    "op": lambda nccl, rank: (nccl.allreduce if rank else nccl.broadcast)([ones()]),
    "root": lambda nccl, rank: nccl.broadcast(ones(), rank),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_mismatched_collectives_raise(on_ranks, name):
    def run(rank):
        nccl = backend()
        with pytest.raises(RuntimeError, match="Mismatched collectives"):
            MISMATCHES[name](nccl, rank).wait()
            torch.cuda.synchronize()
        meet_on_host()
        nccl.abort()
        with contextlib.suppress(RuntimeError):  # the sizes may be reported too
            torch.cuda.synchronize()

    on_ranks(run)


def test_a_receive_of_the_wrong_size_raises(on_ranks):
    def run(rank):
        if rank == 0:
            return dist.send(ones(3), 1)
        with pytest.raises(RuntimeError, match="expects 8 bytes from rank 0, which sent 12"):
            dist.recv(ones(2), 0)
            torch.cuda.synchronize()

    on_ranks(run)


def test_tensors_that_nccl_cannot_take_are_refused(on_ranks):
    def run(rank):
        nccl = backend()
        for x, why in (
            (torch.ones(2), "CUDA"),
            (ones(4)[::2], "contiguous"),
            (ones().short(), "type"),
        ):
            with pytest.raises((TypeError, ValueError), match=why):
                nccl.allreduce([x])

    on_ranks(run)
