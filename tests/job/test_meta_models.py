"""A model built on meta starts as its constructor would have started it."""

import copy
import gc
from contextlib import ExitStack

import pytest
import torch
from torch import nn

import nbdist
from nbdist import runtime
from nbdist.compat import frameworks, meta_history
from nbdist.job import first_values
from nbdist.job.first_values import FirstValues

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def as_on_a_trainer():
    runtime.worker_state.discard(meta_history._Histories)
    with ExitStack() as undoing:
        for undo in *meta_history.install(), frameworks.install():
            undoing.callback(undo)
        yield


def on_meta(build):
    with torch.device("meta"):
        return build()


def values_of(model, loaded=()):
    batches = FirstValues(model, loaded).batches(CPU)
    return {tensor.name: value for batch in batches for tensor, value in batch.items()}


def tensors_of(model):
    return dict([*model.named_parameters(), *model.named_buffers()])


class Applied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, 32), nn.Linear(32, 64)
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.trunc_normal_(module.weight, std=0.02)
            module.bias.data.fill_(3)


class Derived(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(32, 32), nn.Linear(32, 32)
        self.register_buffer("mask", torch.empty(4, 4, dtype=torch.bool))
        self.register_buffer("order", torch.empty(200, dtype=torch.uint8))
        self.init_weights()

    def init_weights(self):
        self.a.weight.data = torch.randn(32, 32) * 5
        self.b.weight.data.copy_(self.a.weight.t())
        self.mask = torch.ones(4, 4, dtype=torch.bool).tril()
        self.order.copy_(torch.arange(200))


class Twice(nn.Linear):
    def __init__(self):
        super().__init__(32, 32)
        self.reset_parameters()


def tied():
    model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 64))
    model[1].weight = model[0].weight
    return model


def tied_to_the_head():
    model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 64))
    model[0].weight = model[1].weight
    return model.double()


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 1, "num_heads": 4}
    return T5ForConditionalGeneration(T5Config(vocab_size=100, **sizes))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes))


def lora(**options):
    import peft

    return peft.get_peft_model(llama(), peft.LoraConfig(r=16, **options))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=32, n_layer=4, n_head=2))


def transformer():
    return nn.Transformer(32, 2, 1, 1, 64, batch_first=True)


@pytest.mark.parametrize("batch_bytes", [1, 1 << 30])
@pytest.mark.parametrize(
    "build", [Applied, Derived, Twice, tied, tied_to_the_head, transformer, t5, gpt2, lora]
)
def test_values_have_the_constructors_distribution(build, batch_bytes, monkeypatch):
    monkeypatch.setattr(first_values, "BATCH_BYTES", batch_bytes)
    torch.manual_seed(0)
    real, values = tensors_of(build()), values_of(on_meta(build))
    assert values.keys() == real.keys()
    for name, value in values.items():
        if not isinstance(real[name], nn.Parameter) or real[name].std() == 0:
            assert torch.equal(value, real[name]), name
        else:
            assert 0.75 < value.std() / real[name].std() < 1.33, name
    if build is Derived:
        assert torch.equal(values["b.weight"], values["a.weight"].t())


def test_a_root_that_sets_everything_does_not_make_everything_whole(monkeypatch):
    monkeypatch.setattr(first_values, "BATCH_BYTES", 1)
    batches = FirstValues(on_meta(transformer)).batches(CPU)
    assert {len(batch) for batch in batches} == {1}


def test_loaded_tensors_are_left_out():
    model = on_meta(lora)
    loaded = {name for name in model.state_dict() if "lora_" not in name}
    assert values_of(model, loaded).keys() == tensors_of(model).keys() - loaded
    assert values_of(on_meta(tied), {"1.weight"}).keys() == {"1.bias"}
    with pytest.raises(ValueError, match=r"b.weight .* from a tensor that is loaded"):
        values_of(on_meta(Derived), {"a.weight"})


def bare(dtype, reset=lambda self: None, register=nn.Module.register_buffer):
    class Bare(nn.Module):
        reset_parameters = reset

    model = Bare()
    register(model, "odd", torch.ones(3, 3, dtype=dtype))
    return model


def zeroed_later():
    model = nn.Linear(2, 2)
    nn.init.zeros_(model.bias)
    return model


def set_later(write, name="weight", build=lambda: nn.Linear(2, 2)):
    def made():
        model = build()
        write(model.get_parameter(name))
        return model.double()

    return made


def halve(param):
    param.data = param.data / 2


LORA_B = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.default.weight"


class Truncated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        nn.init.trunc_normal_(self.layer.weight)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bare(torch.bool), "odd is on the meta"),
        (lambda: bare(torch.float32, register=setattr), "odd is on the meta"),
        (lambda: bare(torch.bool, lambda self: self.odd.tril_()), "odd is on the meta"),
        (lambda: bare(torch.int64, lambda self: self.odd[0].zero_()), "odd is on the meta"),
        (lambda: bare(torch.cfloat, lambda self: self.odd[0].zero_()), "odd is on the meta"),
        (zeroed_later, "bias was changed in place.*reset_parameters"),
        (Truncated, "layer.weight was set by a function of nn.init"),
        (lambda: copy.deepcopy(Truncated()), "layer.weight may have been set by Truncated.__init"),
        (set_later(lambda p: p.data[0].zero_()), "weight was set through .data"),
        (set_later(halve), "weight was set through .data"),
        (set_later(nn.init.trunc_normal_), "weight was set by a function of nn.init"),
        (set_later(lambda p: nn.init.orthogonal_(p.data)), "weight was set by a function"),
        (set_later(nn.init.zeros_, "lm_head.weight", llama), "lm_head.weight was changed in"),
        (set_later(halve, "lm_head.weight", llama), "lm_head.weight was set through .data"),
        (set_later(nn.init.normal_, LORA_B, lora), "lora_B.default.weight was changed in"),
        (lambda: copy.deepcopy(tied()), "0.weight is tied.*Embedding or Linear"),
        (lambda: lora(init_lora_weights="eva"), "lora_A.default.weight is on the meta"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*eva")
def test_what_cannot_be_repeated_is_refused_by_name(build, message):
    model = on_meta(build)
    before = tensors_of(model)
    with pytest.raises(ValueError, match=message):
        values_of(model)
    assert all(tensor is before[name] for name, tensor in tensors_of(model).items())


def test_data_is_watched_only_while_a_meta_parameter_exists():
    model = on_meta(set_later(lambda p: p.data.shape))
    assert values_of(model).keys() == {"weight", "bias"}
    assert "data" in vars(nn.Parameter)
    del model
    gc.collect()
    assert nn.Parameter(torch.ones(1)).data.item() == 1
    assert "data" not in vars(nn.Parameter)


def test_a_recurrent_model_trains_like_a_real_one(cluster):
    def run():
        torch.manual_seed(0)
        real = nn.LSTM(4, 4, 2)
        with torch.device("meta"):
            model = nn.LSTM(4, 4, 2)
        seen = []
        model.bias_hh_l0.register_hook(seen.append)
        torch.manual_seed(0)
        nbdist.distribute(model, None, nbdist.Plan(place={"weight*": ("dp", None)}))
        for net in model, real:
            net(torch.ones(3, 4))[0].sum().backward()
        torch.testing.assert_close(model.weight_ih_l0.grad + 0, real.weight_ih_l0.grad)
        assert len(seen) == 1

    cluster.call(run)
