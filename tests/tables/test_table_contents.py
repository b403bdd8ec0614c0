"""Tables of 1 to 4 shards in one process, against a plain dict."""

import random
import signal
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from nbdist.ps.tables import DynamicEmbedding, TableFullError, hash_strings
from nbdist.ps.tables.gradient import sum_rows
from nbdist.ps.tables.hashing import deduplicate, initial_rows, owners
from nbdist.ps.tables.index import KeyIndex
from nbdist.ps.tables.links import LocalLink
from nbdist.ps.tables.rows import Rows
from nbdist.ps.tables.rules import RowOptimizer
from nbdist.ps.tables.shard import TableShard
from nbdist.ps.tables.spec import Spec
from nbdist.ps.tables.storage import Matrix
from nbdist.ps.tables.table import ShardedTable

CPU = torch.device("cpu")


def sharded(shards, evict="lru", max_rows=None):
    spec = Spec(2, torch.float64, 3, 1.0, max_rows, evict)
    return ShardedTable(spec, [LocalLink(spec, CPU) for _ in range(shards)])


def ints(keys):
    return np.array(keys, np.int64)


class Model:
    """What a table should hold: key -> [row, Adagrad's slot, uses, time of last use]."""

    def __init__(self, evict):
        self.rows, self.time, self.evict = {}, 0, evict

    def initial(self, key):
        return initial_rows(ints([key]), 2, 3, 1.0)[0].double()

    def touch(self, keys, uses):
        self.time += 1
        for key in keys:
            entry = self.rows.setdefault(key, [self.initial(key), 0.5, 0, 0])
            entry[2:] = entry[2] + uses, self.time

    def restrict(self, n):
        def score(key):
            return (self.rows[key][2] if self.evict == "lfu" else 0, self.rows[key][3], key)

        for key in sorted(self.rows, key=score, reverse=True)[n:]:
            del self.rows[key]


@pytest.mark.parametrize("evict", ["lru", "lfu"])
@pytest.mark.parametrize("seed", range(4))
def test_random_operations_match_a_dict(seed, evict):
    rng = random.Random(seed)
    table, model = sharded(seed + 1, evict), Model(evict)
    universe = [0, -1, -2, 2**63 - 1, -(2**63), *(rng.getrandbits(64) - 2**63 for _ in range(300))]
    rule = RowOptimizer("adagrad", lr=0.1, accumulator=0.5)
    for _ in range(200):
        keys = rng.choices(universe[: rng.choice([10, 305])], k=rng.choice([0, 1, 5, 40]))
        action = rng.choice(["use", "train", "train", "peek", "upsert", "remove", "evict", "move"])
        if action in ("use", "train", "peek"):
            got = table.fetch(ints(keys), insert=action != "peek", unique=rng.random() < 0.5)
            if action != "peek":
                model.touch(keys, 1)
            assert got.keys[got.inverse].tolist() == keys
            for key, row in zip(keys, got.rows[got.inverse], strict=True):
                expected = model.rows[key][0] if key in model.rows else model.initial(key)
                assert torch.allclose(row, expected, rtol=0, atol=1e-12)
        if action == "train":
            distinct = sorted(set(keys))
            grad = torch.ones(len(distinct), 2, dtype=torch.float64)
            table.scatter(
                TableShard.update, ints(distinct), grad, everywhere=True, scale=1.0, rule=rule
            )
            table.tick = 0
            for entry in (model.rows[key] for key in distinct):
                entry[1] += 1
                entry[0] = entry[0] - 0.1 / entry[1] ** 0.5
        elif action == "upsert":
            rows = torch.tensor([[rng.random(), i] for i in range(len(keys))], dtype=torch.float64)
            table.upsert(ints(keys), rows.view(-1, 2))
            model.touch(keys, 0)
            for key, row in zip(keys, rows, strict=True):
                model.rows[key][0] = row
        elif action == "remove":
            table.remove(ints(keys))
            for key in keys:
                model.rows.pop(key, None)
        elif action == "evict":
            n = max(0, len(model.rows) - rng.choice([-1, 0, 1, 1, 2, 3, 25]))
            table.restrict(n)
            model.restrict(n)
        elif action == "move" and rng.random() < 0.3:
            old, table = table, sharded(rng.randint(1, 4), evict)
            table.restore(old.progress(), old.chunks())
        held, rows = table.export()
        assert held.tolist() == sorted(model.rows)
        assert sum(table.sizes()) == len(model.rows)
        if model.rows:
            expected = torch.stack([model.rows[key][0] for key in sorted(model.rows)])
            assert torch.allclose(rows, expected, rtol=0, atol=1e-12)


def test_index_survives_churn_in_constant_memory():
    index, rng = KeyIndex(), np.random.default_rng(0)
    index.reserve(6000)
    batches, sizes = [], []
    for turn in range(60):
        keys = (np.arange(2000) + 2000 * turn) << int(rng.integers(0, 2)) * 40 | 1 << 62
        batches.append((keys, index.add(keys)))
        if len(batches) == 3:
            gone, _ = batches.pop(0)
            assert index.remove(gone) == 2000
            assert (index.find(gone) == -1).all()
        assert all((index.find(keys) == places).all() for keys, places in batches)
        sizes.append(index.nbytes)
    assert index.end == 6000 and sizes[-1] == sizes[10]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_matrix_keeps_its_rows_as_it_grows(dtype):
    matrix, views = Matrix(64, dtype, CPU), []
    rows = torch.randn(3, 64).to(dtype)
    matrix.reserve(10)
    matrix.put(np.array([9, 0, 4]), rows)
    for capacity in (20_000, 50_000, 90_000, 200_000):
        matrix.reserve(capacity)
        matrix.data[-1] = 1
        assert torch.equal(matrix.get(np.array([9, 0, 4])), rows)
        if capacity == 50_000:
            views.append(matrix.data[9])
    assert torch.equal(views[0], rows[0])


def test_new_rows_depend_on_seed_and_key_alone():
    keys = np.arange(-2000, 2000)
    rows = initial_rows(keys, 7, 1, 0.5)
    assert torch.equal(initial_rows(keys[::-3].copy(), 7, 1, 0.5), rows.flip(0)[::3])
    assert abs(rows.mean()) < 0.02 and abs(rows.std() - 0.5) < 0.02
    columns = torch.cat([rows, rows.roll(1, 0), initial_rows(keys, 7, 2, 0.5)], 1)
    assert (torch.corrcoef(columns.T) - torch.eye(21)).abs().max() < 0.07


@pytest.mark.parametrize("stride", [1, 3, 2**32])
def test_regular_keys_spread_evenly(stride):
    assert np.bincount(owners(np.arange(9000) * stride, 3)).min() > 2800


@pytest.mark.parametrize("length", [0, 1, 2, 1000, 200_000])
def test_repeats_are_found_and_summed(length):
    ids = np.random.default_rng(length).integers(-length, length + 1, length) << 40
    keys, inverse = deduplicate(ids)
    assert np.array_equal(np.sort(keys), np.unique(ids)) and np.array_equal(keys[inverse], ids)
    values = torch.randint(100, (length, 3)).float()
    expected = np.zeros((len(keys), 3), np.float32)
    np.add.at(expected, inverse, values.numpy())
    assert np.array_equal(sum_rows(values, inverse, len(keys)), expected)


def test_string_keys_are_stable():
    # printf abc | b2sum -l 64
    abc = int.from_bytes(bytes.fromhex("d8bb14d833d59559"), "little", signed=True)
    assert hash_strings("abc").item() == abc
    nested = hash_strings([["abc", "é"], [b"abc", ""]])
    assert nested.shape == (2, 2) and nested[:, 0].tolist() == [abc, abc]
    assert hash_strings(np.array(["abc"])).tolist() == hash_strings(iter(["abc"])).tolist() == [abc]
    assert hash_strings([]).shape == (0,)
    with pytest.raises(TypeError, match="not NoneType"):
        hash_strings(["a", None])
    with pytest.raises(TypeError, match="equally long"):
        hash_strings([["a"], ["b", "c"]])


def test_a_late_trainer_does_not_evict_twice():
    first = sharded(2)
    second = ShardedTable(first.spec, first.links, trainer=1)
    for table in (first, second):
        table.fetch(np.arange(10), insert=True, unique=True)
    first.restrict(4)
    first.fetch(ints([20, 21]), insert=True, unique=True)
    second.restrict(4)
    assert second.export()[0].tolist() == [6, 7, 8, 9, 20, 21]


def test_max_rows_bounds_size_and_memory():
    table = DynamicEmbedding(2, max_rows=10)
    optimizer = torch.optim.Adam(table.parameters())
    for step in range(30):
        table(torch.arange(4) + 4 * step).sum().backward()
        assert table.size() == len(table.export()[0]) == min(10, 4 * step + 4)
        optimizer.step()
        optimizer.zero_grad()
    assert table.export()[0].tolist() == list(range(110, 120))
    assert table._binding.table.statuses()[0].end == 14
    for step in range(600):  # Lookups that no step follows
        table(torch.tensor([1000 + step]))
    assert table._binding.table.statuses()[0].end < 300


def test_outgrowing_a_limit_raises_and_changes_nothing(monkeypatch):
    strict = DynamicEmbedding(2, max_rows=3, evict=None)
    strict(torch.tensor([1, 2, 3, 3]))
    with pytest.raises(TableFullError, match="4 rows, past max_rows=3"):
        strict(torch.tensor([3, 4]))
    assert strict.export()[0].tolist() == [1, 2, 3]
    with pytest.raises(TableFullError, match="4 distinct keys"):
        DynamicEmbedding(2, max_rows=3)(torch.arange(4))

    table = DynamicEmbedding(2)
    table(torch.arange(5))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100))
    with pytest.raises(TableFullError, match="more memory than cpu"):
        table(torch.arange(1000))
    assert table.size() == 5


def test_an_interrupt_leaves_no_key_without_its_row(monkeypatch):
    table, add = DynamicEmbedding(2), Rows._add

    def interrupted(*args):
        places = add(*args)
        signal.raise_signal(signal.SIGINT)
        return places

    monkeypatch.setattr(Rows, "_add", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            table(torch.arange(5))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert torch.equal(table.export()[1], DynamicEmbedding(2).eval()(torch.arange(5)))
