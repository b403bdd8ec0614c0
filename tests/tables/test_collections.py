"""A DLRM-shaped model with a collection, against dense tables in one process."""

import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import nbdist
from nbdist.ps import pipe
from nbdist.ps.tables.hashing import initial_rows
from tests.support.cases import mostly_slow
from tests.tables.reference import KEYS, batch

close = partial(torch.testing.assert_close, rtol=0, atol=1e-9)
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")
WIDTHS = {"user": 4, "film": 4, "city": 2, "tags": 4, "idle": 2}


def start_rows(name):
    return initial_rows(KEYS.numpy(), WIDTHS[name], len(name) + ord(name[0]), 1.0).double()


def collection():
    tags = nbdist.DynamicEmbeddingBag(4, "mean", dtype=torch.float64)
    tables = nbdist.DynamicEmbeddingCollection(
        {**WIDTHS, "tags": tags}, features={"seen": "film"}, dtype=torch.float64
    )
    for name, table in tables.items():
        table.upsert(KEYS, start_rows(name))
    return tables


class DenseTables(nn.ModuleDict):
    def __init__(self):
        super().__init__()
        for name, width in WIDTHS.items():
            kind = nn.EmbeddingBag if name == "tags" else nn.Embedding
            self[name] = kind(len(KEYS), width, sparse=True, _weight=start_rows(name))

    def forward(self, features):
        rows = {}
        for name, given in features.items():
            ids, *rest = given if isinstance(given, tuple) else [given]
            rows[name] = self[name.replace("seen", "film")](torch.searchsorted(KEYS, ids), *rest)
        return rows


class Dlrm(nn.Module):
    def __init__(self, tables):
        super().__init__()
        torch.manual_seed(0)
        self.tables, self.bottom, self.top = tables, nn.Linear(3, 4), nn.Linear(27, 1)
        self.double()

    def forward(self, x, features):
        rows = self.tables(features)
        vectors = [self.bottom(x), rows["user"], rows["film"], rows["tags"], rows["seen"].sum(1)]
        stacked = torch.stack(vectors, 1)
        pairs = (stacked @ stacked.mT).flatten(1)
        return self.top(torch.cat([pairs, rows["city"]], 1)).sigmoid().mean()


def inputs(step, rank):
    n, seed = 3 + (step + rank) % 3, 100 * step + 10 * rank
    features = {name: batch(seed + i, n) for i, name in enumerate(["user", "film", "city", "idle"])}
    features["seen"] = batch(seed + 4, 2 * n).view(n, 2)
    features["tags"] = batch(seed + 5, 7), torch.tensor([0, 0, 2, 3, 7][:n])
    return torch.linspace(-1, step, 3 * n).view(n, 3).double(), features


def reference(trainers):
    model = Dlrm(DenseTables())
    optimizer, losses = optim.Adagrad(model.parameters(), 0.1), []
    for step in range(6):
        optimizer.zero_grad()
        losses.append(torch.stack([model(*inputs(step, rank)) for rank in range(trainers)]))
        losses[-1].mean().backward()
        optimizer.step()
    return torch.stack(losses).detach(), {n: t.weight.detach() for n, t in model.tables.items()}


def train(first, second, prefetch, folder):
    """The plan changes while a prefetch is under way, and a new job goes on from a checkpoint."""
    rank, losses = dist.get_rank(), []

    def start(plan):
        model = Dlrm(collection())
        optimizer = optim.Adagrad(model.parameters(), 0.1)
        return model, optimizer, nbdist.distribute(model, optimizer, plan)

    model, optimizer, job = start(first)
    for step in range(6):
        if prefetch:
            model.tables.prefetch(inputs(step + 1, rank)[1])
        optimizer.zero_grad()
        losses.append(model(*inputs(step, rank)))
        losses[-1].backward()
        optimizer.step()
        if step == 1:
            job.apply(second)
        if step == 3:
            job.save(folder)
            model, optimizer, job = start(first)
            job.load(folder)
    return torch.stack(losses).detach(), {n: t.export()[1] for n, t in model.tables.items()}


@pytest.mark.parametrize("servers", mostly_slow([0, 1, 2, 3], lambda servers: servers < 2))
def test_a_recommender_matches_dense_tables(clusters, servers, tmp_path):
    cluster = clusters(*{0: (3, 0), 1: (2, 1)}.get(servers, (4, 3)))
    first = nbdist.Plan(place={"tables.*": ["ps0", "ps2"]}) if servers == 2 else None
    second = nbdist.Plan(place={"tables.film.weight": "trainer1", "top.weight": (None, "dp")})
    losses, weights = reference(len(cluster.trainers))
    for prefetch in False, True:
        answers = cluster.call(train, first, second, prefetch, tmp_path / str(prefetch))
        for rank, answer in enumerate(answers.values()):
            close(answer, (losses[:, rank], weights))


def test_a_local_collection_matches_dense_tables():
    model = Dlrm(collection())
    optimizer = optim.Adagrad(model.parameters(), 0.1)
    for step in range(6):
        model.tables.prefetch(inputs(step + 1, 0)[1])
        optimizer.zero_grad()
        model(*inputs(step, 0)).backward()
        optimizer.step()
    close({name: table.export()[1] for name, table in model.tables.items()}, reference(1)[1])


def test_under_a_model_axis_and_in_the_planner(cluster):
    def run():
        model = Dlrm(collection())
        optimizer, rank = optim.Adagrad(model.parameters(), 0.1), dist.get_rank()
        plan = nbdist.Plan(mesh={"tp": 2}, place={"bottom.weight": ("tp", None)})
        nbdist.distribute(model, optimizer, plan, example=inputs(0, 0))
        for step in range(6):
            optimizer.zero_grad()
            model(*inputs(step, rank)).backward()
            optimizer.step()
        return {name: table.export()[1] for name, table in model.tables.items()}

    close(cluster.call(run)["trainer1"], reference(2)[1])
    predicted = nbdist.explain(Dlrm(collection()), None, inputs(0, 0), workers=2, ps=1).traffic
    rows = len(inputs(0, 0)[1]["city"].unique())
    assert predicted.total(tensor="tables.city.weight", kind="parameter") == 2 * rows * 2 * 8


def messages_in_a_step(separate):
    tables = nbdist.DynamicEmbeddingCollection({f"t{i}": 2 + i % 2 for i in range(8)})
    optimizer = optim.SGD(tables.parameters(), 0.1)
    nbdist.distribute(tables, optimizer)
    ids, sent, send = dict.fromkeys(tables, KEYS), [], pipe.Pipe.send
    tables(ids)  # a job's first forward also tells the servers what they hold
    pipe.Pipe.send = lambda *args: sent.append(args) or send(*args)
    try:
        rows = [tables[name](KEYS) for name in ids] if separate else tables(ids).values()
        lookups = len(sent)
        sum(one.sum() for one in rows).backward()
        optimizer.step()
    finally:
        pipe.Pipe.send = send
    return lookups, len(sent) - lookups


def test_tables_share_their_messages(cluster):
    assert set(cluster.call(messages_in_a_step, False).values()) == {(1, 2)}
    assert set(cluster.call(messages_in_a_step, True).values()) == {(8, 2)}


def prefetch_and_edit():
    """Trainer0 alone edits the table between trainer1's prefetch and its lookup."""
    tables = nbdist.DynamicEmbeddingCollection({"a": 64}, evict="lfu")
    nbdist.distribute(tables, None)
    table, ids, seen = tables["a"], {"a": torch.arange(100)}, []
    edits = [
        lambda: None,
        lambda: table.upsert([3], torch.ones(1, 64)),
        lambda: table.remove([3]),
        lambda: [table.upsert([key], torch.ones(1, 64)) for key in range(20)],
        table.reset_parameters,
    ]
    tables.prefetch({"a": torch.arange(500, 600)})
    sizes = [table.size()]
    for edit in edits:
        dist.barrier()
        tables.prefetch(ids)
        table.size()
        dist.barrier()
        if dist.get_rank() == 0:
            edit()
        dist.barrier()
        seen.append(torch.equal(tables(ids)["a"], table(ids["a"])))
        sizes.append(table.size())
    return seen, sizes


def test_a_prefetch_changes_no_result(cluster):
    for answer in cluster.call(prefetch_and_edit).values():
        assert answer == ([True] * 5, [0, 100, 100, 100, 100, 100])


def test_prefetched_rows_travel_once(cluster):
    def run():
        tables = nbdist.DynamicEmbeddingCollection({"a": 64})
        nbdist.distribute(tables, None)
        tables["a"].size()
        tables.prefetch({"a": torch.arange(100)})
        tables({"a": torch.arange(100)})

    cluster.reset_traffic()
    cluster.call(run)
    assert cluster.traffic().total(kind="parameter", dst="trainer1") == 100 * 64 * 4


def test_hooks_and_mistakes():
    tables = nbdist.DynamicEmbeddingCollection({"a": 2, "b": 2})
    rows = tables({"a": KEYS, "b": KEYS})
    assert not torch.equal(rows["a"], rows["b"])
    tables["b"].register_forward_hook(lambda module, args, output: output * 2)
    assert torch.equal(tables({"b": KEYS})["b"], rows["b"] * 2)
    with pytest.raises(ValueError, match=r"'c' has no table\. The tables are a, b"):
        tables({"c": KEYS})
    with pytest.raises(ValueError, match="'type': that_name"):
        nbdist.DynamicEmbeddingCollection({"type": 2})
    with pytest.raises(TypeError, match="dict from features to ids"):
        tables(KEYS)


def count_missed_updates(bound, dense):
    """Each step adds 1 to one row, so the row tells how many steps came between pull and push."""
    model = nn.ModuleDict({"table": nbdist.DynamicEmbedding(1, init_std=0.0)})
    model["gain"] = nn.Linear(1, 1).requires_grad_(dense)
    optimizer = optim.SGD(model.parameters(), 1.0)
    plan = nbdist.Plan(place={"gain.*": "ps"}, ps_mode="async", ps_staleness=bound)
    nbdist.distribute(model, optimizer, plan)
    key, missed = torch.tensor([7]), []
    for _ in range(8):
        row = model["table"](key)
        (model["gain"](torch.ones(1)).sum() - row.sum()).backward()
        time.sleep(0.02 * (1 + 3 * dist.get_rank()))
        missed.append(model["table"].export()[1].item() - row.item())
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
    return max(missed), model["table"].export()[1].item()


@pytest.mark.parametrize(("bound", "dense"), [(None, False), (0, False), (1, True), (0, True)])
def test_staleness_bounds_tables(cluster, bound, dense):
    missed, totals = zip(*cluster.call(count_missed_updates, bound, dense).values(), strict=True)
    assert totals == (16, 16)
    assert max(missed) > 0 if bound is None else max(missed) <= bound


def test_saving_in_geo_mode(cluster, tmp_path):
    def run():
        def start(mode):
            model = nn.ModuleDict({"table": nbdist.DynamicEmbedding(1, init_std=0.0)})
            model["dense"] = nn.Linear(1, 1, bias=False)
            nn.init.zeros_(model["dense"].weight)
            optimizer = optim.SGD(model.parameters(), 1.0)
            plan = nbdist.Plan(place={"dense.*": "ps"}, ps_mode=mode, geo_steps=4)
            return model, optimizer, nbdist.distribute(model, optimizer, plan)

        model, optimizer, job = start("geo")
        for _ in range(5 + 2 * dist.get_rank()):  # neither ends at an exchange
            (-model["table"](torch.tensor([7])) - model["dense"](torch.ones(1))).backward()
            optimizer.step()
            optimizer.zero_grad()
        job.save(tmp_path)
        model, _, job = start("sync")
        job.load(tmp_path)
        return model["table"].export()[1].item(), model["dense"].weight.item()

    assert set(cluster.call(run).values()) == {(6.0, 6.0)}
