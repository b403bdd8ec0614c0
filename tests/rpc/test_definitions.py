"""A cell's class reads the globals of its process, however its instances have travelled."""

import copy
import io
import subprocess
import sys

import cloudpickle
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from nbdist.checkpoint import storage
from nbdist.rpc.serializer import Packer

DEFINE = """
import dataclasses, enum
GAIN = 1.0
def squash(x): return x.tanh()
class Mode(enum.Enum):
    ON = 1
@dataclasses.dataclass
class Settings:
    mode: Mode = Mode.ON
    def gain(self): return GAIN
class Scaled(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.settings, self.act = Settings(), squash
    def forward(self, x): return self.act(super().forward(x)) * GAIN
kept = Scaled()
methods = Scaled.forward, Settings.gain
"""
UNCHANGED = "(Scaled.forward, Settings.gain) == methods"


def everywhere(cluster, expression):
    (value,) = set(cluster.gather(expression).values())
    return value


def test_a_pull_and_a_push_bring_back_each_trainers_own_class(cluster):
    cluster.run(DEFINE)
    cluster.push(back=cluster.pull("kept"), on="*")
    cluster.run("GAIN = 2.0")
    assert everywhere(cluster, f"type(back) is Scaled and {UNCHANGED}")
    assert everywhere(cluster, "back.settings == Settings() and back.settings.gain()") == 2
    assert cluster.gather("back.settings.gain()", on="ps0") == {"ps0": 1}
    cluster.run("GAIN = 3.0", on="ps0")
    assert cluster.gather("back.settings.gain()", on="ps0") == {"ps0": 3}


def test_a_pulled_class_has_the_trainers_globals_until_the_notebook_assigns_its_own(
    cluster, monkeypatch
):
    monkeypatch.setattr(sys.modules["__main__"], "GAIN", -1.0, raising=False)
    cluster.run(DEFINE)
    first = cluster.pull("Settings()")
    assert first.gain() == 1
    cluster.run("GAIN = 2.0")
    second = cluster.pull("Settings()")
    assert type(second) is type(first) and second.gain() == 2
    sys.modules["__main__"].GAIN = 3.0
    assert second.gain() == 3
    cluster.run("Settings.gain = lambda self: 4")
    assert (cluster.pull("Settings()").gain(), first.gain()) == (4, 3)


def test_a_shipment_applies_only_the_notebooks_edits_to_a_class(cluster):
    class Counter:
        count, limit = 0, -1

    cluster.push(Counter=Counter)
    cluster.run("Counter.count = 7")
    Counter.limit = -2
    cluster.push(counter=Counter())
    assert everywhere(cluster, "counter.count, Counter.limit") == (7, -2)


def test_a_checkpoint_leaves_classes_alone_and_uses_their_latest_definition(cluster, tmp_path):
    cluster.push(folder=str(tmp_path))
    cluster.run(DEFINE + "job = nbdist.distribute(kept, None)")
    cluster.run("job.save(folder, {'s': Settings()}); s = job.load(folder).extra['s']; GAIN = 2.0")
    assert everywhere(cluster, f"{UNCHANGED} and s.gain()") == 2
    cluster.run(DEFINE + "s = job.load(folder).extra['s']")
    assert everywhere(cluster, "type(s) is Settings")
    cluster.run("del Settings; s = job.load(folder).extra['s']; GAIN = 5.0")
    assert everywhere(cluster, "s.gain()") == 5


def test_what_plain_cloudpickle_has_stored_loads_by_the_same_rules(monkeypatch):
    main = sys.modules["__main__"]
    for name in "GAIN", "Old":
        monkeypatch.setattr(main, name, None, raising=False)
    exec("GAIN = 1\nclass Old:\n    def gain(self): return GAIN", vars(main))
    method = main.Old.gain
    torch.save(main.Old(), file := io.BytesIO(), pickle_module=cloudpickle)
    main.GAIN = 2
    assert storage.deserialize(io.BytesIO(file.getvalue())).gain() == 2
    assert main.Old.gain is method


def test_a_pulled_model_can_be_saved_copied_and_opened_elsewhere(cluster, tmp_path):
    cluster.run(
        DEFINE + "from torch.nn.utils.parametrizations import weight_norm\n"
        "remote = nbdist.RemoteModule('ps0', Scaled)\n"
        "model = torch.nn.Sequential(kept, weight_norm(Scaled()), remote)"
    )
    model, x = cluster.pull("model"), torch.ones(2)
    expected = cluster.pull("model(torch.ones(2))")
    torch.save(model, path := tmp_path / "model.pt")
    for one in model, copy.deepcopy(model), torch.load(path, weights_only=False):
        torch.testing.assert_close(one(x), expected)
        assert type(one[0]) is type(model[0])
    assert copy.copy(model[0]).act(x).equal(x.tanh())
    code = f"import torch; print(torch.load('{path}', weights_only=False)(torch.ones(2)).tolist())"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert printed.stdout.strip() == str(model(x).tolist()), printed.stderr


@pytest.mark.parametrize("kind", ["weight_norm", "orthogonal", "spectral_norm"])
def test_a_parametrized_module_travels_and_stays_parametrized(kind):
    layer = getattr(parametrizations, kind)(nn.Linear(3, 3)).eval()
    torch.save(Packer().pack(layer).load(), file := io.BytesIO())
    back = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert back.weight.equal(layer.weight)
    back.load_state_dict(layer.state_dict())
    assert type(parametrize.remove_parametrizations(back, "weight")) is nn.Linear
