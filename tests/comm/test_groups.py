import contextlib
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import nbdist
from nbdist import comm
from nbdist.comm import World, rounds
from nbdist.comm.wire import ChannelSockets
from nbdist.plan import Workers

EVERYONE = ["trainer0", "trainer1", "trainer2", "ps0"]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8]


def values(member, count, dtype, seed):
    generator = torch.Generator().manual_seed(seed * 10 + member)
    return torch.randint(0, 30, (count,), generator=generator).to(dtype)


def random_operations(seed, workers):
    """Launch operations in batches, wait in any order, and compare with plain torch."""
    draw, me, checked = random.Random(seed), comm.world().name, 0
    choices = [draw.sample(workers, size) for size in (1, 2, 2, 3, 3, len(workers))]
    for case in range(30):
        members = draw.choice(choices)
        dtype, root = draw.choice(DTYPES), draw.randrange(len(members))
        sizes = [draw.choice([0, 1, 7, 5000, 300_000 * (case % 4 == 0)]) for _ in members]
        op = draw.choice(["sum", "max", "min"])
        if me not in members:
            continue
        g = comm.group(members)
        inputs = torch.stack([values(i, sum(sizes), dtype, case) for i in range(g.size)])
        mine, total = inputs[g.rank], inputs.sum(0).to(dtype)
        reduced, copied, gathered = mine.clone(), mine.clone(), torch.empty_like(mine)
        piece, source = torch.empty(sizes[g.rank], dtype=dtype), mine.clone()
        inbox = {i: torch.empty_like(piece) for i in range(g.size)}
        works = [
            g.all_reduce(reduced, None, op),
            g.broadcast(copied, root, None),
            g.all_gather(gathered, mine.split(sizes)[g.rank], sizes, None),
            g.reduce_scatter(piece, source, sizes, None),
            g.exchange(dict(enumerate(mine.split(sizes))), inbox, None),
        ]
        shared = g.share(bytes([g.rank]) * sizes[g.rank], "a test")
        for work in random.Random(g.rank).sample(works, len(works)):
            work.wait()
            assert work.done()
        assert torch.equal(
            reduced, {"sum": total, "max": inputs.amax(0), "min": inputs.amin(0)}[op]
        )
        assert torch.equal(copied, inputs[root])
        assert torch.equal(gathered, torch.cat([x.split(sizes)[i] for i, x in enumerate(inputs)]))
        assert torch.equal(piece, total.split(sizes)[g.rank])
        assert torch.equal(source, mine)
        assert all(torch.equal(inbox[i], x.split(sizes)[g.rank]) for i, x in enumerate(inputs))
        assert shared == [bytes([i]) * size for i, size in enumerate(sizes)]
        checked += 1
    return checked


def test_operations_equal_plain_torch(each_crew):
    assert all(each_crew.run(random_operations, 0, each_crew.trainers))


def test_servers_can_be_members(crew):
    assert all(crew.run(random_operations, 1, EVERYONE, on=EVERYONE))


def test_awkward_tensors(each_crew):
    def work():
        g = comm.group([0, 1, 2])
        strided = (torch.arange(6.0).view(2, 3) * g.rank).t()
        parameter = torch.nn.Parameter(torch.tensor(float(g.rank)))
        flags = torch.tensor([g.rank == 1, False])
        for tensor, op in ((strided, "sum"), (parameter, "sum"), (flags, "max")):
            g.all_reduce(tensor, None, op).wait()
        with torch.inference_mode():
            inferred = torch.ones(100_000)
            g.all_reduce(inferred, None).wait()
        inferred_sum = inferred.sum().item()
        parameter.untyped_storage().resize_(8)  # ZeRO frees storage this way
        return strided.tolist(), parameter.item(), flags.tolist(), inferred_sum

    assert each_crew.run(work) == [([[0, 9], [3, 12], [6, 15]], 3, [True, False], 300_000)] * 3


def test_operations_finish_while_nobody_waits(each_crew):
    def work():
        g, tensor = comm.group([0, 1, 2]), torch.ones(2_000_000)
        pending = g.all_reduce(tensor, None)
        if g.rank:
            pending.wait()
        g.share(b"", "after the others have finished")
        pending.wait()
        return tensor.unique().tolist()

    assert each_crew.run(work) == [[3.0]] * 3


def test_the_backend_is_the_one_that_was_chosen(each_crew):
    def work():
        cpu = torch.device("cpu")
        return comm.group([0, 1, 2]).backend_name(cpu), comm.group(EVERYONE).backend_name(cpu)

    expected = "channel" if each_crew.backend == "channel" else "gloo"
    assert each_crew.run(work) == [(expected, "channel")] * 3


def test_a_bad_choice_of_backend_is_refused_before_any_worker_starts(monkeypatch):
    monkeypatch.setenv("NBDIST_BACKEND", "mpi")
    with pytest.raises(ValueError, match=r"NBDIST_BACKEND is 'mpi'\. Set it to 'gloo'"):
        nbdist.Cluster(2, device="cpu", namespace={})


def test_only_shares_count_as_exchanges(each_crew):
    def work():
        g, before = comm.group([0, 1, 2], "counted"), comm.exchanges()
        g.all_reduce(torch.ones(2), None).wait()
        g.share_object(None, "a test")
        comm.group([comm.world().name]).share(b"", "alone")
        return comm.exchanges() - before

    assert each_crew.run(work) == [1] * 3


def test_a_transfer_needs_no_third_member_and_checks_its_size(each_crew):
    def work(room):
        g, tensor = comm.group([2, 0, 1], "two ends"), torch.zeros(room)
        ends = ({1: torch.ones(3)}, {}) if g.rank == 2 else ({}, {2: tensor})
        g.exchange(*ends, None).wait()
        return tensor.tolist()

    for room in 2, 4:
        results = each_crew.attempt(work, room, on=["trainer0", "trainer1"])
        texts = [one.text for one in results if getattr(one, "type", "") == "Mismatch"]
        assert texts and "12 bytes" in texts[0], results
    assert each_crew.run(work, 3, on=["trainer0", "trainer1"]) == [[1] * 3, [0] * 3]


def test_only_the_two_ends_take_part_in_a_transfer(crew):
    def work():
        g, tensor = comm.group(EVERYONE, "ends"), torch.full((3,), comm.world().rank or 7)
        (
            g.exchange({2: tensor}, {}, None) if g.rank == 3 else g.exchange({}, {3: tensor}, None)
        ).wait()
        return tensor.tolist()

    assert crew.run(work, on=["trainer2", "ps0"]) == [[7] * 3] * 2


@pytest.mark.parametrize("count", [9, 13, 16])
def test_share_in_large_groups(count):
    results = [[] for _ in range(count)]
    plans = [rounds.share(i, count, bytes([i]) * i, results[i]) for i in range(count)]
    while all(current := [next(plan, None) for plan in plans]):
        for me, (_, [(source, inbox)]) in enumerate(current):
            [(target, message)] = current[source][0]
            assert target == me
            inbox += message
    assert results == [[bytes([i]) * i for i in range(count)]] * count


@pytest.mark.parametrize(
    ("count", "dtype", "words"),
    [(5, torch.float32, "5 float32"), (4, torch.int32, "4 int32")],
)
def test_a_mismatch_is_an_error_and_the_next_sum_is_right(each_crew, count, dtype, words):
    def work(mismatch):
        g = comm.group([0, 1, 2])
        tensor = torch.ones(count, dtype=dtype) if mismatch and g.rank == 1 else torch.ones(4)
        g.all_reduce(tensor, None).wait()
        return tensor.tolist()

    failures = each_crew.attempt(work, True)
    assert {failure.type for failure in failures} <= {"Mismatch", "Aborted"}
    assert any(failure.type == "Mismatch" and words in failure.text for failure in failures)
    assert each_crew.run(work, False) == [[3.0] * 4] * 3


def test_bad_arguments_are_refused_before_anything_is_sent(crew):
    def work():
        g, tensor = comm.group([0, 1, 2]), torch.ones(3)
        for call, words in [
            (lambda: comm.group([0, 1, 2, 9]), "no worker 'trainer9'"),
            (lambda: comm.group(["ps0"]), "must hold trainer"),
            (lambda: g.all_reduce(tensor, None, "mean"), "'sum', 'max' or 'min'"),
            (lambda: g.broadcast(tensor, 3, None), "3 members"),
            (lambda: g.all_gather(tensor, tensor, [1, 1, 1], None), "sizes"),
            (lambda: g.all_reduce(tensor.to_sparse(), None), "dense"),
        ]:
            with pytest.raises((ValueError, TypeError), match=words):
                call()
        return g.share_object({"rank": g.rank}, "a test")

    assert crew.run(work) == [[{"rank": 0}, {"rank": 1}, {"rank": 2}]] * 3


def test_outside_a_worker_the_error_says_what_to_do():
    with pytest.raises(RuntimeError, match="%%distributed"):
        comm.world()


@pytest.mark.parametrize("secret", [b"right", b"wrong"])
def test_a_connection_needs_the_secret(tmp_path, secret):
    store, workers = dist.HashStore(), Workers.of(2)
    listeners = [
        ChannelSockets(
            World(
                name, workers, store, torch.device("cpu"), tmp_path, 0, "127.0.0.1", "h", key, None
            )
        )
        for name, key in (("trainer0", b"right"), ("trainer1", secret))
    ]
    try:
        for listener in listeners:
            listener.begin_epoch()
        with listeners[1].connect("stream", "trainer0") as connection:
            if secret == b"wrong":
                connection.settimeout(60)
                with contextlib.suppress(ConnectionResetError):  # closed with the hello unread
                    assert connection.recv(1) == b""
            else:
                listeners[0].await_arrival("stream", "trainer1", 60)
            taken = listeners[0].take("stream", "trainer1")
            assert (taken is not None) == (secret == b"right")
            if taken is not None:
                taken.close()
    finally:
        for listener in listeners:
            listener.close()


def test_gpus_follow_the_notebooks_numbering(tmp_path):
    workers = Workers(("cuda:2", "cuda:3"))
    device = torch.device("cuda", 1)
    here = World("trainer1", workers, dist.HashStore(), device, tmp_path, 0, "", "h", b"", (2, 3))
    assert here.local_device("cuda:3") == here.local_device("cuda") == device
    assert here.device_name(torch.device("cuda", 0)) == "cuda:2"
    with pytest.raises(ValueError, match="can't see cuda:0"):
        here.local_device("cuda:0")


@pytest.mark.parametrize(
    ("devices", "hosts", "expected"),
    [
        (("cuda:0", "cuda:1"), "aa", True),
        (("cuda:0", "cuda:0"), "ab", True),
        (("cuda:0", "cuda:0"), "aa", False),
        (("cuda:0", "cpu"), "aa", False),
    ],
)
def test_nccl_needs_a_gpu_for_each_trainer(tmp_path, devices, hosts, expected):
    store, cpu = dist.HashStore(), torch.device("cpu")
    worlds = [
        World(f"trainer{i}", Workers(devices), store, cpu, tmp_path, 0, "", host, b"", None)
        for i, host in enumerate(hosts)
    ]
    for one in worlds:
        one.announce()
    with mock.patch.object(dist, "is_nccl_available", lambda: True):
        assert [one.nccl for one in worlds] == [expected] * 2
