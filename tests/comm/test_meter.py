import sys
import time
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from nbdist import comm
from nbdist.comm import meter
from nbdist.traffic import Feed, Label, Prediction, Traffic
from tests.comm import counters, models

MIB = 1 << 20
EVERYONE = ["trainer0", "trainer1", "trainer2", "ps0"]


def metered(crew, work, *args, on=None):
    crew.ask(meter.reset, on=EVERYONE)
    crew.run(work, *args, on=on)
    return Traffic.from_reports(crew.ask(meter.report, on=EVERYONE))


def mib(count=1):
    return torch.ones(count * MIB // 4)


def each(count=1):
    return [mib(count) for _ in range(3)]


def at_root(tensors):
    return tensors if dist.get_rank() == 1 else None


def ring():
    rank = dist.get_rank()
    ops = [
        dist.P2POp(dist.isend, mib(), (rank + 1) % 3),
        dist.P2POp(dist.irecv, mib(), (rank - 1) % 3),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()


def any_source():
    if dist.get_rank():
        dist.send(mib(), 0)
    else:
        assert {dist.recv(mib()), dist.recv(mib())} == {1, 2}


def uneven_all_to_all():
    size = (dist.get_rank() + 1) * MIB // 4
    dist.all_to_all_single(mib(6), torch.ones(3 * size), [MIB // 4, MIB // 2, 3 * MIB // 4], None)


def wide(wrap):
    model = wrap(torch.nn.Linear(768, 512))
    for _ in range(2):
        model(torch.ones(1, 768)).sum().backward()


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model)


def private(op, members):
    g = comm.group(members)
    sizes = {2: [1, 3], 3: [1, 3, 0], 4: [1, 2, 0, 1]}[g.size]
    sizes = [size * MIB // 4 for size in sizes]
    pieces = Label("parameter", "forward", (("w", tuple(4 * size for size in sizes)),))
    whole, own = Label("gradient", "backward", (("w", 4 * MIB),)), torch.ones(sizes[g.rank])
    ends = {(g.rank + 1) % g.size: mib(4)}, {(g.rank - 1) % g.size: mib(4)}
    arguments = {
        "all_reduce": (mib(4), whole),
        "broadcast": (mib(4), 1, whole),
        "all_gather": (mib(4), own, sizes, pieces),
        "reduce_scatter": (own, mib(4), sizes, pieces),
        "exchange": (*ends, whole),
    }
    getattr(g, op)(*arguments[op]).wait()


STOCK = {
    "all_reduce": lambda: dist.all_reduce(mib()),
    "sparse": lambda: dist.all_reduce((mib() * (dist.get_rank() > 0)).to_sparse()),
    "reduce": lambda: dist.reduce(mib(), 1),
    "broadcast": lambda: dist.broadcast(mib(), 1),
    "all_gather": lambda: dist.all_gather(each(), mib()),
    "reduce_scatter": lambda: dist.reduce_scatter(mib(), each()),
    "gather": lambda: dist.gather(mib(), at_root(each()), 1),
    "scatter": lambda: dist.scatter(mib(), at_root(each()), 1),
    "all_to_all": uneven_all_to_all,
    "objects": lambda: dist.all_gather_object([None] * 3, bytes(MIB)),
    "isend": ring,
    "any_source": any_source,
    "functional_gather": lambda: functional.all_gather_tensor(mib(), 0, dist.group.WORLD).sum(),
    "functional_scatter": lambda: functional.reduce_scatter_tensor(
        mib(3), "sum", 0, dist.group.WORLD
    ).sum(),
    "ddp": lambda: wide(torch.nn.parallel.DistributedDataParallel),
    "fsdp": lambda: wide(sharded),
}
PRIVATE = ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "exchange"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's TCP counters")
@pytest.mark.parametrize("case", STOCK)
def test_each_pairs_bytes_are_within_two_percent_of_the_sockets(crew, case):
    compare_with_sockets(crew, STOCK[case])


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's TCP counters")
@pytest.mark.parametrize("op", PRIVATE)
def test_so_are_those_of_nbdists_own_groups(each_crew, op):
    trainers = ["trainer2", "trainer0", "trainer1"]
    for members in ["trainer2", "ps0", *trainers[1:]], trainers, trainers[1:]:
        compare_with_sockets(each_crew, private, op, members, on=members)


def compare_with_sockets(crew, work, *args, on=None):
    def count():
        counts = crew.ask(counters.received, on=EVERYONE)
        assert all(isinstance(one, dict) for one in counts), str(counts)
        return dict(zip(EVERYONE, counts, strict=True))

    before = count()
    traffic = metered(crew, work, *args, on=on)
    actual = counters.between(before, count())
    large = {pair: size for pair, size in actual.items() if size > MIB / 20}
    assert large
    assert {p: s for p, s in traffic.by("src", "dst").items() if s > MIB / 20} == pytest.approx(
        large, rel=0.02
    )


def test_a_prediction_equals_the_measurement(each_crew):
    labels = {
        "all_reduce": Label("gradient", "backward", (("a", 28), ("b", 4))),
        "all_gather": Label("parameter", "forward", (("a", (4, 0, 8)), ("b", (4, 8, 8)))),
    }

    def work():
        g = comm.group([0, 1, 2])
        g.all_reduce(torch.ones(8), labels["all_reduce"]).wait()
        g.all_gather(
            torch.ones(8), torch.ones([2, 2, 4][g.rank]), [2, 2, 4], labels["all_gather"]
        ).wait()
        g.all_reduce(torch.ones(8), None).wait()
        g.share(b"not recorded", "a test")

    prediction = Prediction(
        dict.fromkeys(EVERYONE, "cpu"), "channel" if each_crew.backend == "channel" else "gloo"
    )
    for op, label in labels.items():
        prediction.collective(op, [[0, 1, 2]], label)
    measured, columns = metered(each_crew, work), ("src", "dst", "kind", "phase", "tensor", "op")
    assert measured.by(*columns) == prediction.build().by(*columns)
    assert measured.by("kind") == {"gradient": 2 * 2 * 32, "parameter": 2 * 32}


def sizes():
    return {name: parameter.nbytes for name, parameter in models.network().named_parameters()}


@pytest.mark.parametrize("kind", ["ddp", "ddp-unused", "ddp-hook", "ddp-compiled"])
def test_ddp_buckets_are_attributed_to_their_tensors(crew, kind):
    crew.run(models.build, kind)
    traffic = metered(crew, models.train, kind, range(3))
    for step in range(3):
        gradients = traffic.select("gradient", step=step, phase="backward")
        assert gradients.by("tensor") == {name: 2 * 2 * size for name, size in sizes().items()}
    assert traffic.total("parameter") == 0
    held = traffic.memory["trainer1/cpu"]
    assert held["peak"] > held["optimizer"] > held["gradient"] >= sum(sizes().values())


def test_fsdp_moves_parameters_and_gradients(crew):
    crew.run(models.build, "fsdp")
    step = metered(crew, models.train, "fsdp", range(2)).select(step=1)
    once = {name: 2 * size for name, size in sizes().items()}
    assert step.select("parameter", phase="forward").by("tensor") == once
    regathered = {name: size for name, size in once.items() if not name.startswith("3.")}
    assert step.select("parameter", phase="backward").by("tensor") == regathered
    assert step.select("gradient").by("tensor", value="payload") == once
    assert step.select("gradient").by("tensor") == dict(Counter(once) + Counter(once))


def test_what_is_not_known_is_called_other(crew):
    crew.run(models.build, "tp")
    traffic = metered(crew, lambda: (models.train("tp", [0]), models.rank_sum()))
    assert traffic.by("kind", "phase", "tensor") == {
        ("activation", "forward", "(DTensor)"): 4 * 4 * 6 * 8,
        ("other", "backward", "(DTensor)"): 4 * 4 * 6 * 8,
        ("other", "other", ""): 4 * 4,
    }


@pytest.mark.parametrize("own", [False, True])
def test_waiting_is_counted_though_a_report_comes_meanwhile(crew, own):
    def work():
        while dist.get_rank() == 2 and not models.kept.pop("go", False):
            time.sleep(0.01)
        label = Label("other", "other", (("x", 12),))
        comm.group([0, 1, 2]).all_reduce(torch.ones(3), label).wait() if own else models.rank_sum()

    crew.ask(meter.reset)
    feed = Feed(lambda cursors: crew.ask(meter.report, cursors))
    crew.begin(work)
    while not str(crew.wait_states()["trainer0"]):
        time.sleep(0.01)
    feed.poll()
    time.sleep(0.2)
    crew.ask(lambda: models.kept.update(go=True), on=["trainer2"])
    crew.results()
    traffic = feed.poll()
    assert traffic.by("dst", value="wait")["trainer0"] >= 0.2
    assert traffic.total() == (48 if own else 16)


def test_a_feed_fetches_only_news_and_follows_a_reset(crew):
    def push(step, count):
        meter.set_step(step)
        for _ in range(count):
            meter.record(
                meter.Way("backward", "gradient", "w", "push", comm.world().name, "ps0"), 10
            )

    def fetch(cursors):
        fetched[:] = crew.ask(meter.report, cursors, on=EVERYONE)
        return fetched

    fetched, feed = [], Feed(fetch)
    metered(crew, push, 4, 1000)
    assert feed.poll().total() == 30_000
    crew.run(lambda: (push(5, 2), meter.mark("an edit")))
    traffic = feed.poll()
    assert [len(report.table.rows) for report in fetched] == [2, 2, 2, 0]
    assert (traffic.by("step"), traffic.marks) == ({4: 30_000, 5: 60}, ((5, "an edit"),))
    metered(crew, push, 0, 1)
    assert (feed.poll().total(), feed.poll().marks) == (30, ())


def test_memory_sources_add_up_until_cancelled(crew):
    def work():
        key, before = ("cpu", "optimizer"), meter.report().memory.get(("cpu", "optimizer"), 0)
        cancels = [
            meter.memory_source(lambda device=device: {(device, "optimizer"): 5})
            for device in ("cpu", "ps0/cpu", torch.device("cpu"))
        ]
        during = meter.report().memory[key] - before
        for cancel in cancels:
            cancel()
        return during, meter.report().memory.get(key, 0) - before

    assert crew.run(work, on=["ps0"]) == [(15, 0)]
