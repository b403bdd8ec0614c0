"""`presets.tensor_parallel` splits most of each family of models, with no fallback."""

from functools import partial

import pytest
import torch

from nbdist import presets
from tests.spmd import zoo
from tests.spmd.harness import Pair, close

SIZES = zoo.SIZES | {"num_hidden_layers": 1, "intermediate_size": 24, "pad_token_id": 0}
FALCON = {key: value for key, value in SIZES.items() if key != "intermediate_size"}
EXPERTS = {"num_key_value_heads": 2, "num_local_experts": 4, "output_router_logits": True}
FAMILIES = {  # the class, its options, and the last names of the layers' matrices that stay whole
    "phi3": ("Phi3", SIZES, set()),
    "mamba": ("Mamba", {"vocab_size": 37, "num_hidden_layers": 1, "hidden_size": 16}, set()),
    "mixtral": ("Mixtral", SIZES | EXPERTS, {"gate"}),
    "falcon": ("Falcon", FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2}, set()),
    "falcon with one key": ("Falcon", FALCON, {"query_key_value", "dense"}),
}


def build(name):
    import transformers

    family, options, _ = FAMILIES[name]
    config = getattr(transformers, f"{family}Config")(**options)
    return transformers.AutoModelForCausalLM.from_config(config)


def loss(call, number):
    return call(**zoo.text(number + 2), use_cache=False).loss


def train(name):
    plan = presets.tensor_parallel(build(name), tp=2)
    pair = Pair(partial(build, name), plan, loss, dtype=torch.float32)
    pair.optimizers[0].param_groups[0]["eps"] = pair.optimizers[1].param_groups[0]["eps"] = 1e-2
    pair.train(2)
    close(pair.job.state_dict(), pair.twin.state_dict(), 1e-5)
    matrices = (name for name, p in pair.model.named_parameters() if p.ndim > 1 and ".0." in name)
    return {name.split(".")[-2] for name in matrices if name not in pair.specs()}, pair.fallbacks()


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_split_and_matches_ddp(cluster, name):
    assert cluster.call(train, name)["trainer0"] == (FAMILIES[name][2], [])
