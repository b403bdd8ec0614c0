"""``weights=`` and `Job.save_pretrained`, against transformers, peft and safetensors themselves."""

import copy
import re
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import nbdist
from nbdist import Plan
from nbdist.checkpoint import CheckpointError
from nbdist.checkpoint.pretrained import saving
from tests.job.plans import PLANS
from tests.job.twins import Net, loss_of
from tests.support.cases import mostly_slow

same = partial(assert_close, rtol=0, atol=0, check_device=False)
TINY = {"vocab_size": 33, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def here():
    return nbdist.comm.world().device


def on_first(function, *args, **kwargs):
    if torch.distributed.get_rank() == 0:
        function(*args, **kwargs)
    torch.distributed.barrier()


def stored_net(path):
    """In half precision, and with only the second name of the tied weight."""
    torch.manual_seed(1)
    model = Net()
    model.norm.running_mean.normal_()
    state = model.half().state_dict()
    save_file({key: value for key, value in state.items() if key != "embed.weight"}, path)
    return model.double()


def load_and_train(path, plan, meta, out):
    with torch.device("meta" if meta else here()):
        model = Net().double()
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.5)
    job = nbdist.distribute(model, optimizer, plan, weights=path)
    loaded = job.state_dict()
    loss_of(model, 0).backward()
    optimizer.step()
    job.save_pretrained(out)
    return loaded, job.loading_info


def trained_by_ddp(model):
    model = model.to(here())
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.5)
    ddp = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    loss_of(ddp, 0).backward()
    optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(("plan", "meta"), [*((plan, True) for plan in PLANS), ("mixed", False)])
def test_a_plain_module_is_loaded_trained_and_saved(cluster, tmp_path, plan, meta):
    expected = stored_net(path := tmp_path / "net.safetensors")
    answers = cluster.call(load_and_train, path, PLANS[plan], meta, tmp_path / "out")
    for loaded, info in answers.values():
        same(loaded, expected.state_dict())
        assert info == ([], [])
    trained = cluster.call(trained_by_ddp, expected)["trainer0"]
    del trained["head.weight"]
    assert_close(load_file(tmp_path / "out/model.safetensors"), trained, rtol=0, atol=1e-9)


@pytest.mark.slow
def test_no_weight_travels_as_it_is_loaded(clusters, tmp_path):
    expected = nn.Linear(6, 50)
    save_file(expected.state_dict(), path := tmp_path / "model.safetensors")

    def run():
        plan = Plan(place={"weight": "ps", "bias": ("dp",)})
        nbdist.distribute(nn.Linear(6, 50, device="meta"), None, plan, weights=path.parent)

    (cluster := clusters(4, 3)).reset_traffic()
    cluster.call(run)
    assert cluster.traffic().total(kind="parameter") == 0
    same(
        cluster.call(lambda: nbdist.job.find("model").state_dict())["trainer0"],
        expected.state_dict(),
    )


def test_refusals_name_the_cause_and_keep_the_running_job(cluster, tmp_path):
    good = nn.Linear(2, 3).state_dict()
    for name, state in {
        "shape": {**good, "bias": torch.zeros(4)},
        "int8": {**good, "weight": torch.zeros(3, 2, dtype=torch.int8)},
        "other": {"kernel": torch.zeros(1)},
        "untied": {"weight": torch.zeros(3, 2), "twin": torch.ones(3, 2)},
    }.items():
        save_file(state, tmp_path / name)
    (tmp_path / "cut").write_bytes((tmp_path / "shape").read_bytes()[:-3])
    (tmp_path / "index").mkdir()
    (tmp_path / "index/model.safetensors.index.json").write_text('{"weight_map": {"a": "gone"}}')
    messages = {
        "shape": "its bias has shape (4,), but bias has (3,)",
        "int8": "quantised to I8",
        "other": "It has kernel; the model has weight",
        "untied": "weight and twin are tied in this model, but differ",
        "cut": "can't be read as safetensors",
        "index": "gone of",
        "absent": "does not exist",
        ".": "has neither model.safetensors",
    }

    def run():
        job = nbdist.distribute(nn.Linear(2, 3).to(here()), None)
        for name, message in messages.items():
            model = nn.Linear(2, 3, device="meta")
            model.twin = model.weight
            with pytest.raises(CheckpointError, match=re.escape(message)):
                nbdist.distribute(model, None, weights=tmp_path / name)
        with pytest.raises(CheckpointError, match="it is a file"):
            job.save_pretrained(tmp_path / "shape")
        assert not job.closed

    cluster.call(run)


def test_a_failed_save_leaves_the_last_one(cluster, tmp_path):
    def run():
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))).to(here())
        job = nbdist.distribute(model, None, nbdist.presets.zero3(model))

        def reopened():
            blank = nn.Sequential(*(nn.Linear(8, 8, device="meta") for _ in range(4)))
            return nbdist.distribute(blank, None, name="copy", weights=tmp_path).state_dict()

        def fail_at_the_second(tensors, path, metadata):
            if "00002" in path.name:
                raise OSError("No space left on device")
            save_file(tensors, path, metadata)

        with pytest.MonkeyPatch.context() as patch:
            for value, smallest in enumerate([1 << 20, 1, 1, 1 << 20, 1]):
                patch.setattr(saving, "_SMALLEST_FILE", smallest)
                nn.init.constant_(model[3].weight, value)
                job.save_pretrained(tmp_path)
                same(reopened(), saved := job.state_dict())
            nn.init.zeros_(model[0].weight)
            patch.setattr(saving, "save_file", fail_at_the_second)
            with pytest.raises(CheckpointError, match="No space left"):
                job.save_pretrained(tmp_path)
        same(reopened(), saved)

    (tmp_path / "tokenizer.json").write_text("{}")
    cluster.call(run)
    shards = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    left = sorted(path.name for path in tmp_path.iterdir())
    assert left == [*shards, "model.safetensors.index.json", "tokenizer.json"]


def round_trip(family, folder):
    """Mixtral's files hold each expert apart. GPT-2's and BERT's are of a model with no head."""
    import transformers as hf

    gpt2 = {"vocab_size": 33, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 4}
    stored, wanted, config = {
        "llama": (hf.AutoModelForCausalLM,) * 2
        + (hf.LlamaConfig(**TINY, tie_word_embeddings=True),),
        "mixtral": (hf.AutoModelForCausalLM,) * 2
        + (hf.MixtralConfig(**TINY, num_local_experts=11),),
        "gpt2": (hf.AutoModel, hf.AutoModelForCausalLM, hf.GPT2Config(**gpt2)),
        "bert": (hf.AutoModel, hf.AutoModelForSequenceClassification, hf.BertConfig(**TINY)),
    }[family]
    original = stored.from_config(copy.deepcopy(config)).bfloat16()
    on_first(original.save_pretrained, folder / "in", max_shard_size="4KB")
    expected = wanted.from_pretrained(folder / "in", dtype=torch.float32)
    ids = torch.arange(6, device=here()).view(2, 3)
    for number, make_plan in enumerate(
        [
            nbdist.presets.zero3,
            lambda model: Plan(place={"*": "ps0"}),
            lambda model: nbdist.presets.tensor_parallel(model, (ids,), tp=2),
        ][: 2 if family == "mixtral" else 3]
    ):
        with torch.device("meta"):
            model = wanted.from_config(copy.deepcopy(config)).eval()
        job = nbdist.distribute(model, None, make_plan(model), weights=folder / "in")
        new = job.loading_info.missing_keys
        assert new == (["classifier.weight", "classifier.bias"] if family == "bert" else [])
        state = job.state_dict()
        expected.load_state_dict({key: state[key] for key in new}, strict=False)
        same(state, expected.state_dict())
        with torch.no_grad():
            assert_close(model(ids).logits, expected.to(here())(ids).logits)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(saving, "_SMALLEST_FILE", 1 << 20 if number else 1)
            job.save_pretrained(folder / "out")
        again, info = wanted.from_pretrained(folder / "out", output_loading_info=True)
        same(again.state_dict(), state)
        assert not any(info.values())
        torch.distributed.barrier()
    on_first(expected.save_pretrained, folder / "theirs")
    keys = [set(load_file(folder / name / "model.safetensors")) for name in ("out", "theirs")]
    assert keys[0] == keys[1]


@pytest.mark.parametrize(
    "family", mostly_slow(["llama", "mixtral", "gpt2", "bert"], lambda name: name != "gpt2")
)
def test_transformers_models_load_and_save_as_theirs_do(cluster, tmp_path, family):
    cluster.call(round_trip, family, tmp_path)


def adapt(folder):
    import peft
    import transformers as hf

    config = hf.LlamaConfig(**{**TINY, "intermediate_size": 256})
    on_first(hf.LlamaForCausalLM(config).save_pretrained, folder / "base")
    base = hf.LlamaForCausalLM.from_pretrained(folder / "base").to(here())
    ids = torch.arange(6, device=here()).view(2, 3)
    lora = peft.LoraConfig(r=2, modules_to_save=["norm"], target_modules=["q_proj", "v_proj"])
    with torch.device("meta"):
        model = peft.get_peft_model(hf.LlamaForCausalLM(config), lora)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    job = nbdist.distribute(model, optimizer, nbdist.presets.zero3(model), weights=folder / "base")
    assert all(".lora_" in key for key in job.loading_info.missing_keys)
    output = model(ids, labels=ids)
    assert_close(output.logits, untrained := base(ids).logits)
    output.loss.backward()
    optimizer.step()
    trained = model(ids).logits.detach()
    assert not torch.allclose(trained, untrained)
    job.save_pretrained(folder / "adapter")
    assert_close(peft.PeftModel.from_pretrained(base, folder / "adapter")(ids).logits, trained)

    dora = peft.get_peft_model(hf.LlamaForCausalLM(config), peft.LoraConfig(use_dora=True))
    with pytest.raises(CheckpointError, match="DoRA"):
        nbdist.distribute(dora, None, weights=folder / "base")


def test_an_adapter_is_trained_over_a_loaded_base_and_travels_alone(cluster, tmp_path):
    cluster.call(adapt, tmp_path)
    cluster.reset_traffic()
    cluster.call(lambda: nbdist.job.find("model").save_pretrained(tmp_path / "adapter"))
    adapter = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert 0 < cluster.traffic().total() <= sum(tensor.nbytes for tensor in adapter.values()) / 2


@pytest.mark.slow
def test_a_hub_name(cluster):
    def run():
        import transformers as hf

        name = "distilbert/distilgpt2"
        with torch.device("meta"):
            model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(name))
        plan = Plan(place={"*": ("dp",), "*c_*.weight": ("dp", None), "*w?e.weight": "ps0"})
        job = nbdist.distribute(model, None, plan, weights=name)
        same(job.state_dict(), hf.AutoModelForCausalLM.from_pretrained(name).state_dict())
        assert job.loading_info == ([], [])

    cluster.call(run)


def partly_frozen():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 2)).to(here())
    expected = copy.deepcopy(model)
    plan = Plan(place={"*weight": ("dp", None), "0.bias": "ps0"})
    return model, expected, nbdist.distribute(model, None, plan)


def test_a_frozen_tensor_in_a_state_dict_is_gathered_only_if_it_is_used(cluster):
    def look():
        state = nbdist.job.find("model").model.state_dict()
        return tuple(state["0.weight"].shape), state["0.weight"].dtype

    cluster.call(lambda: partly_frozen() and None)
    cluster.reset_traffic()
    assert cluster.call(look)["trainer1"] == ((64, 64), torch.float32)
    assert cluster.traffic().total(dst="trainer0") == 64 * 4


def test_lazy_entries_behave_as_tensors(cluster, tmp_path):
    def run():
        model, expected, job = partly_frozen()
        wanted, state = expected.state_dict(), model.state_dict()
        if torch.distributed.get_rank() == 0:
            torch.save(state, tmp_path / "state.pt")
        torch.distributed.all_reduce(done := torch.ones(1, device=here()))
        assert done.item() == 2
        same(torch.load(tmp_path / "state.pt", weights_only=True), wanted)
        same(copy.deepcopy(model.state_dict()), wanted)
        same(torch.tensor(model.state_dict()["0.weight"]), wanted["0.weight"])
        save_file(model.state_dict(), path := tmp_path / str(torch.distributed.get_rank()))
        same(load_file(path), dict(wanted))
        (other := copy.deepcopy(expected)).load_state_dict(model.state_dict(), assign=True)
        assert type(other[0].weight) is nn.Parameter
        del other
        model.state_dict()["0.weight"].mul_(2)
        wanted["0.weight"].mul_(2)
        same(job.state_dict(), wanted)
        state = model.state_dict()
        nbdist.distribute(nn.Linear(1, 1).to(here()), None)
        same(state, wanted)

    cluster.call(run)
    cluster.run("from tests.checkpoint.test_pretrained import partly_frozen")
    cluster.run("model, expected, job = partly_frozen(); state = model.state_dict()")
    cluster.run("assert torch.equal(state['0.weight'], expected[0].weight)", on="trainer1")
