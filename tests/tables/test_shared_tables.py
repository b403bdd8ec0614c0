"""Tables on servers and trainers, against one process with a dense `nn.Embedding`."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import nbdist
from nbdist.ps.tables.hashing import owners
from nbdist.ps.tables.shard import TableShard
from tests.tables.reference import DIM, KEYS, Dense, batch, loss_of, start_rows

close = partial(torch.testing.assert_close, rtol=0, atol=1e-9)
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")


class Net(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        self.table = embedding
        self.gain = nn.Parameter(torch.linspace(1, 2, DIM, dtype=torch.float64))

    def forward(self, ids):
        return self.gain.sum() if ids is None else loss_of(self.table(ids) * self.gain)


def make_table(**options):
    table = nbdist.DynamicEmbedding(DIM, dtype=torch.float64, **options)
    table.upsert(KEYS, start_rows())
    return table


def on(*devices, **options):
    return nbdist.Plan(place={"table.weight": list(devices)}, **options)


def ids_of(step, rank):
    """Unequal and empty batches; one key, so that shards get none; and a step without the table."""
    if step == 2:
        return KEYS[3].repeat(rank)
    if step == 3 or (step, rank) == (4, 0):
        return None
    return batch(10 * step + rank, (9, 0, 4, 20)[(rank + step) % 4])


def train(model, optimizer, ranks, before_step=lambda step: None):
    """``ranks`` is one trainer's own, or all of them for the reference."""
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    seen = []
    for step in range(6):
        optimizer.zero_grad()
        (sum(model(ids_of(step, rank)) for rank in ranks) / len(ranks)).backward()
        seen.append(before_step(step))
        optimizer.step()
        scheduler.step()
    return seen


def build(embedding, name, plan=None):
    model = Net(embedding)
    optimizer = getattr(optim, name)([{"params": [model.gain]}], lr=0.01)
    optimizer.add_param_group({"params": embedding.parameters(), "lr": 0.1})
    job = None if isinstance(embedding, Dense) else nbdist.distribute(model, optimizer, plan)
    return model, optimizer, job


def reference(name, trainers, sparse=True, hook=None):
    model, optimizer, _ = build(Dense(sparse), name)
    seen = train(model, optimizer, range(trainers), before_step=partial(hook or idle, model))
    return model.table.weight.detach(), seen


def idle(model, step):
    return None


def train_all_optimizers(plan):
    rank = dist.get_rank()
    results = {}
    for name in ("SGD", "Adagrad", "Adam"):
        for unique in (True, False):
            model, optimizer, _ = build(make_table(unique=unique), name, plan)
            optimizer.param_groups[0]["lr"] = 0.0
            train(model, optimizer, [rank])
            results[name, unique] = model.table.export()
    places = model.table._binding.table.ask_all(TableShard.map_rows, function=whereabouts, args=())
    return results, model.table.size(per_shard=True), [place for _, place in places]


def whereabouts(rows):
    return os.getpid(), sorted(rows.index.keys[rows.index.live].tolist())


def sparse_reference(name, trainers):
    model = Net(Dense())
    optimizer = getattr(optim, name.replace("Adam", "SparseAdam"))(model.table.parameters(), lr=0.1)
    train(model, optimizer, range(trainers))
    return model.table.weight.detach()


@pytest.mark.parametrize("servers", [0, 1, 2, 3])
def test_training_matches_a_sparse_embedding(clusters, servers):
    cluster = clusters(*{0: (3, 0), 1: (2, 1)}.get(servers, (4, 3)))
    hosts = {0: cluster.trainers, 2: ["ps2", "ps0"]}.get(
        servers, [f"ps{i}" for i in range(servers)]
    )
    answers = cluster.call(train_all_optimizers, on(*hosts) if servers == 2 else None)
    shard = owners(KEYS.numpy(), len(hosts))
    expected = {name: sparse_reference(name, len(answers)) for name in ("SGD", "Adagrad", "Adam")}
    for results, sizes, places in answers.values():
        for (name, _), (keys, rows) in results.items():
            assert torch.equal(keys, KEYS)
            close(rows, expected[name])
        held = [KEYS[shard == i].tolist() for i in range(len(hosts))]
        assert all(held)
        assert places == [
            (cluster.pids[host], keys) for host, keys in zip(hosts, held, strict=True)
        ]
        assert sizes == {f"{host}/cpu": len(keys) for host, keys in zip(hosts, held, strict=True)}


def clip_norm(model, step):
    return nn.utils.clip_grad_norm_(model.parameters(), 0.5, norm_type=(2, 1, torch.inf)[step % 3])


def clip_value(model, step):
    nn.utils.clip_grad_value_(model.parameters(), 0.1)


def clip_between_passes(model, step):
    """Enough passes that the trainers fold their list of them."""
    norm = clip_norm(model, step)
    for extra in range(18 if step == 1 else 1):
        (model(batch(extra, 3)) / 9).backward()
    return norm


def train_with(hook):
    rank = dist.get_rank()
    model, optimizer, _ = build(make_table(unique=False), "Adagrad")
    seen = train(model, optimizer, [rank], before_step=partial(hook, model))
    return model.table.export()[1], seen


@pytest.mark.parametrize("hook", [clip_norm, clip_value, clip_between_passes])
def test_clipping_sees_the_sum_over_trainers(clusters, hook):
    for answer in clusters(3, 0).call(train_with, hook).values():
        close(answer, reference("Adagrad", 3, sparse=False, hook=hook))


def accumulate_and_scale(distributed):
    ranks = [dist.get_rank()] if distributed else [0, 1]
    model, optimizer, job = build(make_table() if distributed else Dense(sparse=False), "SGD")
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    for step in range(3):
        optimizer.zero_grad(set_to_none=step != 2)
        for part in range(2):
            overflow = {0: torch.inf} if (step, part) == (1, 0) else {}
            loss = sum(
                loss_of(model.table(batch(step + part + r, 5))) * overflow.get(r, 1) for r in ranks
            )
            with job.no_sync() if job and part == 0 else torch.enable_grad():
                scaler.scale(loss / len(ranks)).backward()
        scaler.step(optimizer)
        scaler.update()
    return model.table.eval()(KEYS).detach(), scaler.get_scale()


def test_no_sync_and_an_overflow_on_one_trainer(cluster):
    for answer in cluster.call(accumulate_and_scale, True).values():
        close(answer, accumulate_and_scale(False))


def train_while_moving():
    rank = dist.get_rank()
    model, optimizer, job = build(make_table(evict="lfu"), "Adagrad")
    plans = {0: on("ps1"), 1: on("trainer1", "ps0"), 4: nbdist.Plan()}

    def move(step):  # Between backward and step, so that the gradient has to move too.
        if step in plans:
            job.apply(plans[step])
        return list(model.table.size(per_shard=True))

    homes = train(model, optimizer, [rank], before_step=move)
    rows = model.table.export()[1]
    dist.barrier()
    model.table.restrict(5)
    return rows, homes[:2], model.table.export()[0]


def test_a_move_takes_slots_scores_and_the_gradient_along(clusters):
    batches = [ids_of(step, rank) for step in range(6) for rank in range(4)]
    used = torch.cat([ids for ids in batches if ids is not None])
    counts = (used[:, None] == KEYS).sum(0)
    for rows, homes, kept in clusters(4, 3).call(train_while_moving).values():
        close(rows, reference("Adagrad", 4)[0])
        assert homes == [["ps1/cpu"], ["trainer1/cpu", "ps0/cpu"]]
        survives = torch.isin(KEYS, kept)
        assert len(kept) == 5 and counts[survives].min() >= counts[~survives].max()


def churn(evict, plan=None, distributed=True):
    ranks = [dist.get_rank()] if distributed else range(4)
    model = nn.ModuleDict({"table": nbdist.DynamicEmbedding(2, max_rows=40, evict=evict).double()})
    optimizer = optim.Adam(model.parameters(), lr=0.1)
    if distributed:
        nbdist.distribute(model, optimizer, plan)
    for step in range(12):
        generator = torch.Generator().manual_seed(step)
        ids = torch.randint(-60, 60, (4, 7), generator=generator)[list(ranks)]
        optimizer.zero_grad()
        (model.table(ids).sin().sum() / len(ranks)).backward()
        optimizer.step()
        if step == 5:
            model.table.restrict(15)
    return model.table.export()


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_the_same_rows_survive_on_any_shards(clusters, evict):
    expected = churn(evict, distributed=False)
    assert len(expected[0]) == 40
    for plan in (None, on("ps1", "ps2")):
        for answer in clusters(4, 3).call(churn, evict, plan).values():
            close(answer, expected)


def hammer(mode):
    rank = dist.get_rank()
    model = nn.ModuleDict({"table": nbdist.DynamicEmbedding(1, init_std=0, dtype=torch.float64)})
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    job = nbdist.distribute(model, optimizer, nbdist.Plan(ps_mode=mode))

    def steps(count):
        for _ in range(count):
            optimizer.zero_grad()
            (-model.table(torch.tensor([1, 2, 2, 3, 4, 100 + rank]))).sum().backward()
            optimizer.step()

    steps(10 * (rank + 1))
    job.apply(nbdist.Plan(ps_mode="sync"))
    steps(4)
    return model.table.export()[1].flatten().tolist()


@pytest.mark.parametrize(("mode", "share"), [("async", 1), ("geo", 1 / 4)])
def test_concurrent_updates_are_each_applied_once(clusters, mode, share):
    common = 100 * share + 4
    own = [10 * (rank + 1) * share + 1 for rank in range(4)]
    for rows in clusters(4, 3).call(hammer, mode).values():
        assert rows == [common, 2 * common, common, common, *own]


SETUP = """
from tests.tables.test_shared_tables import *
model, optimizer, job = build(make_table(), "Adagrad")
"""


def test_an_exception_discards_the_staged_gradient(cluster):
    cluster.run(SETUP)
    with pytest.raises(nbdist.WorkerError, match="Ids must be integers"):
        cluster.run("model(KEYS).backward()\nif rank: model(KEYS.float())\noptimizer.step()")
    cluster.run("optimizer.step(); train(model, optimizer, [rank])")
    close(cluster.gather("model.table.export()[1]")["trainer1"], reference("Adagrad", 2)[0])


def test_pull_and_close_give_a_local_module(cluster):
    cluster.run(SETUP + "train(model, optimizer, [rank])")
    expected, pulled = reference("Adagrad", 2)[0], cluster.pull("model")
    assert pulled.table.size(per_shard=True) == {"cpu": len(KEYS)}
    close(pulled.table.export()[1], expected)
    close(cluster.gather("job.state_dict()['table.rows']")["trainer0"], expected)
    pulled(KEYS).backward()
    optim.SGD(pulled.parameters()).step()
    assert not torch.equal(pulled.table.export()[1], expected)

    cluster.run("job = nbdist.distribute(model, optimizer); job.close()")
    for sizes, rows in cluster.gather("model.table.size(True), model.table.export()[1]").values():
        assert sizes == {"cpu": len(KEYS)}
        close(rows, expected)


def test_a_replaced_job_frees_its_table(cluster):
    cluster.run(SETUP + "old = model" + SETUP)
    with pytest.raises(nbdist.WorkerError, match="closed or replaced"):
        cluster.run("old.table.size()")


def test_wrong_optimizers_are_refused(cluster):
    with pytest.raises((nbdist.WorkerError, nbdist.PlanError), match="RMSprop can't train"):
        cluster.run(SETUP.replace("Adagrad", "RMSprop"))
    with pytest.raises(nbdist.WorkerError, match="only the optimizer given"):
        cluster.run(SETUP + "optim.SGD(model.table.parameters()).step()")


@pytest.mark.parametrize("unique", [True, False])
def test_traffic_counts_ids_rows_and_gradients_per_shard(clusters, unique):
    cluster = clusters(4, 3)
    cluster.run(SETUP + f"model.table.unique = {unique}")
    cluster.reset_traffic()
    cluster.run("model(batch(rank, 50)).backward(); optimizer.step()")
    total = partial(cluster.traffic().total, tensor="table.weight")
    ids = batch(1, 50).unique() if unique else batch(1, 50)
    for shard in range(3):
        count, server = int((owners(ids.numpy(), 3) == shard).sum()), f"ps{shard}"
        assert total("parameter", src=server, dst="trainer1") == count * DIM * 8 > 0
        assert total("gradient", src="trainer1", dst=server) == count * DIM * 8
        assert total("other", src="trainer1", dst=server) == 2 * count * 8


def built_on_meta():
    with torch.device("meta"):
        model = nn.Sequential(nbdist.DynamicEmbedding(2, seed=4), nn.Linear(2, 1))
    nbdist.distribute(model, optim.SGD(model.parameters()))
    return model[0](KEYS).detach(), list(model[0].size(per_shard=True))


def test_a_model_built_on_meta(cluster):
    rows, homes = cluster.call(built_on_meta)["trainer1"]
    assert homes == ["ps0/cpu"]
    close(rows, nbdist.DynamicEmbedding(2, seed=4)(KEYS))


def test_a_server_without_memory_refuses_new_rows(cluster):
    cluster.run(SETUP)
    cluster.run(
        "from unittest import mock\n"
        "scarce = mock.patch('psutil.virtual_memory'); scarce.start().return_value.available = 0",
        on="ps0",
    )
    try:
        with pytest.raises(nbdist.WorkerError, match="more memory") as caught:
            cluster.run("model(torch.arange(1000))")
    finally:
        cluster.run("scarce.stop();", on="ps0")
    assert caught.value.kind == "TableFullError"
    close(cluster.gather("model.table.export()")["trainer0"], (KEYS, start_rows()))
