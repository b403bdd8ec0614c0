"""The module without a job, against plain PyTorch."""

import copy
import io
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn, optim

from nbdist.ps.tables import DynamicEmbedding, DynamicEmbeddingBag
from tests.tables.reference import DIM, KEYS, Dense, batch, loss_of, start_rows

close = partial(torch.testing.assert_close, rtol=0, atol=1e-9)


def filled(cls=DynamicEmbedding, **options):
    table = cls(DIM, dtype=torch.float64, **options)
    table.upsert(KEYS, start_rows())
    return table


def train(table, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(table(batch(step, 6))).backward()
        optimizer.step()


@pytest.mark.parametrize("unique", [True, False])
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (optim.SGD, optim.SGD, {"maximize": True}),
        (optim.Adagrad, optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.3}),
        (optim.Adam, optim.SparseAdam, {"betas": (0.8, 0.9), "eps": 1e-3}),
        (optim.SparseAdam, optim.SparseAdam, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_training_matches_a_sparse_embedding(ours, theirs, options, set_to_none, unique):
    table, dense = filled(unique=unique), Dense()
    for module, cls in ((table, ours), (dense, theirs)):
        optimizer = cls([{"params": module.parameters(), "lr": 0.1}], lr=9.0, **options)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        for step, length in enumerate([20, 3, 0, 1, None, 9]):
            if length is not None:
                twice = loss_of(module(batch(step, length))) * module(batch(9, length)).sum().cos()
                twice.backward()
                loss_of(module(batch(step + 50, length // 2))).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad(set_to_none)
    close(table.export()[1], dense.weight)


@pytest.mark.parametrize(
    "make",
    [
        partial(optim.SGD, momentum=0.9, dampening=0.2, weight_decay=0.1),
        partial(optim.SGD, momentum=0.9, nesterov=True),
        partial(optim.Adagrad, weight_decay=0.1),
        partial(optim.Adam, eps=0.0, weight_decay=0.1, amsgrad=True, betas=(0.5, 0.5)),
        partial(optim.AdamW, eps=0.0, weight_decay=0.3),
    ],
)
def test_touched_rows_follow_the_dense_optimizer_and_others_rest(make):
    table, dense = filled(), Dense(sparse=False)
    for module in (table, dense):
        optimizer = make(module.parameters(), lr=0.1)
        for step in range(5):
            optimizer.zero_grad()
            (loss_of(module(KEYS[:6])) / (1 + step)).backward()
            optimizer.step()
    close(table.export()[1], torch.cat([dense.weight[:6], start_rows()[6:]]))


def clip_in_a_hook(model, optimizer, loss):
    def clip(*_):
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    with (
        optimizer.register_step_pre_hook(clip),
        optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad()),
    ):
        loss().backward()
        optimizer.step()


def clip_in_a_closure(model, optimizer, loss):
    def closure():
        model.zero_grad()
        loss().backward()
        return nn.utils.clip_grad_norm_(model.parameters(), 0.5, norm_type=float("inf"))

    return optimizer.step(closure)


def clip_values(model, optimizer, loss):
    optimizer.zero_grad()
    loss().backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.2)
    optimizer.step()


@pytest.mark.parametrize("step", [clip_in_a_hook, clip_in_a_closure, clip_values])
def test_stock_clipping_sees_summed_rows(step):
    results = []
    for embedding in (filled(unique=False), Dense(sparse=False)):
        torch.manual_seed(0)
        model = nn.Sequential(embedding, nn.Linear(DIM, 2).double())
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        norms = [
            step(model, optimizer, lambda n=n, model=model: loss_of(model(batch(n, n))))
            for n in (30, 0, 7)
        ]
        results.append((norms, model.eval()(KEYS)))
    close(*results)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_unscales_and_skips(fused):
    table, dense = filled().float(), Dense(sparse=False).float()
    for module in (table, dense):
        optimizer = optim.SGD(module.parameters(), lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        for step, factor in enumerate([1, float("inf"), 1]):
            optimizer.zero_grad()
            scaler.scale(loss_of(module(batch(step, 8))) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
    torch.testing.assert_close(table.export()[1], dense.weight)


def test_other_optimizers_are_refused_unless_the_table_is_frozen():
    class Lion(optim.SGD):
        def step(self, closure=None):
            pass

    class Renamed(optim.SGD):
        pass

    table = filled()
    for cls in (optim.RMSprop, Lion):
        with pytest.raises(TypeError, match=f"{cls.__name__}.* can't train"):
            train(table, cls(table.parameters()), [0])
    close(table.export()[1], start_rows())
    train(table, Renamed(table.parameters()), [0])
    assert not torch.equal(table.export()[1], start_rows())
    table.zero_grad()
    assert not table.requires_grad_(False)(KEYS).requires_grad
    optim.RMSprop(table.parameters()).step()


def test_shapes_dtypes_and_eval():
    table = DynamicEmbedding(4, seed=7).eval()
    ids = torch.tensor([[[5, -5]], [[2**62, 5]]])
    unseen = table(ids)
    assert unseen.shape == (2, 1, 2, 4) and table.size() == 0
    assert torch.equal(table.train()(ids), unseen) and table.size(per_shard=True) == {"cpu": 3}
    assert torch.equal(table(torch.tensor(5, dtype=torch.int8)), unseen[0, 0, 0])
    assert torch.equal(table(ids.transpose(0, 2)), unseen.transpose(0, 2))
    assert table(torch.zeros(0, 3, dtype=torch.long)).shape == (0, 3, 4)
    assert table.bfloat16()(ids).dtype == torch.bfloat16
    assert [p.numel() for p in table.parameters()] == [0]
    assert table(ids.to("meta")).shape == unseen.shape


def test_a_row_removed_before_the_step_starts_afresh():
    table = DynamicEmbedding(2)
    optimizer = optim.SGD(table.parameters(), lr=1.0)
    start = table(KEYS[:1])
    table.upsert(KEYS[:1], [[9, 9]])
    table(KEYS[:1]).mul_(2).sum().backward()
    table.remove(KEYS[:1])
    table.upsert(KEYS[1:2], [[5, 5]])  # It takes the freed place.
    optimizer.step()
    close(table.export()[1], torch.cat([start - 2, torch.full((1, 2), 5.0)]))


def test_each_step_starts_from_the_rows_as_they_are_then():
    table = DynamicEmbedding(1)
    optimizer = optim.SGD(table.parameters(), lr=1.0)
    table([7]).sum().backward()
    table.upsert([7], [[5.0]])
    optimizer.step()
    table([7])
    optimizer.step()
    optimizer.step()
    assert table.export()[1].item() == 2


def test_rows_made_in_inference_mode_can_be_trained():
    table = DynamicEmbedding(DIM).double()
    with torch.inference_mode():
        before = table(KEYS).clone()
    optimizer = optim.SGD(table.parameters(), lr=1.0)
    table(KEYS).sum().backward()
    optimizer.step()
    close(table.export()[1], before - 1)


def test_torch_compile_leaves_the_lookup_eager():
    table, dense = filled(), Dense()
    train(torch.compile(table, backend="eager"), optim.SGD(table.parameters()), range(2))
    train(dense, optim.SGD(dense.parameters()), range(2))
    close(table.export()[1], dense.weight)


@pytest.mark.parametrize(
    ("act", "error", "match"),
    [
        (lambda t: t(torch.tensor([1.0])), TypeError, "integers, not torch.float32"),
        (lambda t: t(torch.tensor([True])), TypeError, "integers"),
        (lambda t: t(["a"]), TypeError, "hash_strings"),
        (lambda t: t.remove([2**70]), TypeError, "64 bits"),
        (lambda t: t.upsert([1.5], [[0, 0]]), TypeError, "integers"),
        (lambda t: t.upsert([1, 2], torch.zeros(2, 3)), ValueError, r"\(2, 2\), not \(2, 3\)"),
        (lambda t: t.restrict(-1), ValueError, "at least 0"),
        (lambda t: DynamicEmbedding(0), ValueError, "dim"),
        (lambda t: DynamicEmbedding(2, max_rows=1e6), TypeError, "max_rows"),
        (lambda t: DynamicEmbedding(2, evict="fifo"), ValueError, "lru"),
        (lambda t: DynamicEmbeddingBag(2, "max"), ValueError, "sum"),
    ],
)
def test_bad_input(act, error, match):
    table = DynamicEmbedding(2)
    with pytest.raises(error, match=match):
        act(table)
    assert table.size() == 0


def test_an_anchor_cannot_be_tied():
    first, second = DynamicEmbedding(2), DynamicEmbedding(2)
    second.weight = first.weight
    with pytest.raises(ValueError, match="Share the module"):
        second(KEYS)


def through_a_file(table):
    file = io.BytesIO()
    torch.save(nn.Sequential(table).state_dict(), file)
    other = DynamicEmbedding(DIM, evict="lfu", device="meta")
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    nn.Sequential(other).load_state_dict(state, assign=True)
    return other


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, copy.copy, lambda t: pickle.loads(pickle.dumps(t)), through_a_file]
)
def test_a_copy_goes_on_as_the_original(clone):
    table = filled(evict="lfu")
    train(table, optim.Adam(table.parameters(), lr=0.1), range(3))
    other = clone(table)
    for module in (table, other):
        train(module, optim.Adam(module.parameters(), lr=0.1), range(3, 5))
        module.restrict(6)
    close(other.export(), table.export())


def test_the_stored_format():
    state = torch.load(Path(__file__).with_name("table_format_1.pt"), weights_only=True)
    table = DynamicEmbedding(2, evict="lfu")
    table.load_state_dict(state)
    assert table.state_dict().keys() == state.keys()
    assert table.state_dict()["slots.sum"].tolist() == [[1.5, 1.5], [4.5, 4.5]]
    for name, value, match in [
        ("progress", torch.tensor([2, 0]), "format 2"),
        ("rows", torch.zeros(2, 5), r"\(2, 5\), not \(2, 2\)"),
        ("keys", torch.tensor([1, 1]), "not distinct"),
    ]:
        with pytest.raises(RuntimeError, match=match):
            table.load_state_dict({**state, name: value})
    table.restrict(1)
    assert table.export()[0].tolist() == [2**62]


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("layout", ["offsets", "last", "matrix"])
def test_bags_match_a_loop_over_dense_rows(mode, weighted, layout):
    bag = filled(DynamicEmbeddingBag, mode=mode, include_last_offset=layout == "last")
    dense, ids = Dense(), batch(1, 12)
    weights = torch.linspace(1, 2, 12, dtype=torch.float64).requires_grad_(weighted)
    edges = [0, 4, 8, 12] if layout == "matrix" else [0, 5, 5, 6, 12]
    shape = (3, 4) if layout == "matrix" else (12,)
    offsets = {"offsets": torch.tensor(edges[:-1]), "last": torch.tensor(edges)}.get(layout)
    got = bag(ids.view(shape), offsets, weights.view(shape) if weighted else None)
    each = weights if weighted else torch.ones(12, dtype=torch.float64)
    parts = [slice(*edges[i : i + 2]) for i in range(len(edges) - 1)]
    totals = [each[part].sum().clamp(min=1) if mode == "mean" else 1 for part in parts]
    expected = torch.stack(
        [each[p] @ dense(ids[p]) / t for p, t in zip(parts, totals, strict=True)]
    )
    close(got, expected)
    assert bag._nbdist_abstract(ids.view(shape), offsets).shape == got.shape
    (loss_of(got) - loss_of(expected)).backward()
    optim.SGD(bag.parameters(), lr=0.1).step()
    optim.SGD(dense.parameters(), lr=0.1, maximize=True).step()
    close(bag.export()[1], dense.weight)
    if weighted:
        close(weights.grad, torch.zeros_like(weights))


def test_empty_and_malformed_bags():
    bag, none = DynamicEmbeddingBag(2), torch.zeros(0, dtype=torch.long)
    for empty, length in [(bag(none, torch.tensor([0, 0])), 2), (bag(none, none), 0)]:
        assert torch.equal(empty, torch.zeros(length, 2))
        empty.sum().backward()
    for offsets in ([1], [0, 3, 2], [0, 99], [0.0], None):
        with pytest.raises(ValueError, match="offsets"):
            bag(KEYS, offsets)
    with pytest.raises(ValueError, match="one weight per id"):
        bag(KEYS[None], None, torch.ones(3))
    assert bag.size() == 0
