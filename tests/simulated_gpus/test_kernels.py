"""Ops give the CPU's results, under CUDA's rules, and are counted as CUDA would launch them."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from tests.simulated_gpus.activity import recording


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell = kind(8, 4)

    def forward(self, x):
        return self.cell(x)[0]


MODELS = {
    "convolution": lambda: nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2)),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
    "norms": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.Linear(8, 8), nn.RMSNorm(8)),
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("busy", [False, True])
def test_training_matches_the_cpu(name, busy):
    def train(model, x):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            loss = model(x).sin().sum()
            if busy:
                torch.cuda._sleep(20_000_000)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            if busy:
                torch.cuda._sleep(20_000_000)
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    model, x = MODELS[name]().double(), torch.randn(3, 4, 8, dtype=torch.float64)
    on_gpu = train(copy.deepcopy(model).cuda(), x.cuda())
    assert all(tensor.is_cuda for tensor in on_gpu.values())
    torch.testing.assert_close(on_gpu, train(model, x), check_device=False)


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
@pytest.mark.parametrize("op", [torch.add, torch.dot, lambda a, b: torch.cat([a, b])])
def test_devices_do_not_mix(op, other):
    x = torch.ones(2, device="cuda:0")
    op(x, x)
    with pytest.raises(RuntimeError, match="device"):
        op(x, x.to(other))


def test_the_cpu_may_give_scalars_and_indices():
    x = torch.arange(3, device="cuda")
    assert (x * torch.tensor(2))[torch.tensor([2, 1])].tolist() == [4, 2]


def test_numpy_and_missing_devices_are_refused():
    with pytest.raises(TypeError, match="cuda:0"):
        torch.ones(1, device="cuda").numpy()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device=torch.cuda.device_count())


def test_each_device_has_its_own_random_state():
    def draw(device):
        return nn.functional.dropout(torch.rand(64, device=device)).cpu()

    torch.manual_seed(1)
    on_cpu, saved = torch.get_rng_state(), torch.cuda.get_rng_state(0)
    first = draw(0)
    assert torch.equal(draw(1), first) and not torch.equal(draw(0), first)
    torch.cuda.set_rng_state(saved, 0)
    assert torch.equal(draw(0), first) and torch.equal(torch.get_rng_state(), on_cpu)
    own = torch.Generator("cuda").manual_seed(1)
    torch.cuda.manual_seed(1)
    assert torch.equal(torch.rand(3, device=0, generator=own), torch.rand(3, device=0))
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(3, device=0, generator=torch.Generator())


def test_copies_and_files_keep_the_device():
    x, file = torch.arange(4.0, device="cuda:1"), io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    for other in copy.deepcopy(x), pickle.loads(pickle.dumps(x)), torch.load(file):
        torch.testing.assert_close(other, x)


def test_a_resized_output_is_seen_through_its_storage():
    out = torch.empty(0, device="cuda")
    storage = out.untyped_storage()
    torch.index_select(torch.arange(4.0).cuda(), 0, torch.tensor([3, 1]).cuda(), out=out)
    assert out.tolist() == [3, 1] and storage.data_ptr() == out.data_ptr()


LAUNCHES = {
    "views": (0, lambda xs, flat: flat.view(3, 4).t()[1:].unsqueeze(0).detach().split(1)),
    "empty": (0, lambda xs, flat: torch.empty_like(flat)),
    "loop": (3, lambda xs, flat: [x * 2 for x in xs]),
    "foreach": (1, lambda xs, flat: torch._foreach_mul(xs, 2)),
    "foreach copy": (1, lambda xs, flat: torch._foreach_copy_(xs, flat.view(3, 2, 2).unbind())),
    "foreach, strided": (3, lambda xs, flat: torch._foreach_mul_([x[:, 0] for x in xs], 2)),
    "foreach, transposed": (3, lambda xs, flat: torch._foreach_add(xs, [x.t() for x in xs])),
    "cat": (1, lambda xs, flat: torch.cat(xs)),
    "cat, two dtypes": (3, lambda xs, flat: torch.cat([*xs[1:], xs[0].view(torch.int32)])),
    "chunk_cat": (1, lambda xs, flat: torch._chunk_cat(xs, 0, 3)),
    "split copy": (
        1,
        lambda xs, flat: torch.split_with_sizes_copy(flat, [4] * 3, out=[x.view(4) for x in xs]),
    ),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_launches_are_counted(name):
    expected, op = LAUNCHES[name]
    xs, flat = [torch.ones(2, 2, device="cuda") for _ in range(3)], torch.ones(12, device="cuda")
    with recording() as did:
        op(xs, flat)
    assert did.launches.total() == expected, did.launches
