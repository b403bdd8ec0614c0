"""`%dist_export`: the script must do what the notebook did."""

import ast
import json
import runpy
import sys
import types
from pathlib import Path

import nbformat
import pytest
import torch

import nbdist
from nbdist.cluster.export import cells, plans
from tests.scripts.launching import ROOT, torchrun
from tests.support.kernel import Kernel

SETUP = """
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
import matplotlib  # nothing on the workers needs this

WIDTH = 6  # of the hidden layer

# Two layers.
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(4, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.fc2(self.fc1(x).tanh())

def centre(x):
    x -= x.mean(0)

X = torch.from_numpy(np.random.default_rng(0).normal(size=(32, 4))).float()
centre(X)
X[0] = 1
y = torch.randn(32, 1)
unrelated = "left behind"
"""
CURVE = """%%distributed
import json
result = [job.plan.to_json(), nbdist.job.logs("model")["loss"], model.fc2.weight.tolist()]
if rank == 0:
    json.dump(result, open("result.json", "w"))
"""
BUILD = """%%distributed
torch.manual_seed(0)
model = Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
job = nbdist.distribute(model, optimizer, nbdist.Plan(place={"fc2.bias": "ps0"}))
losses = []
"""
TRAIN = """%%distributed
%%time
for step in range(steps):
    loss = F.mse_loss(model(X[rank::world_size]), y[rank::world_size])
    loss.backward(); optimizer.step(); optimizer.zero_grad()
    losses.append(loss.item())
len(losses)
"""
REPORT = """%%distributed
import json
!echo shell
if rank == 0:
    weight = model.fc1.weight.tolist()
    json.dump([losses, weight, job.plan.to_json(), note], open("result.json", "w"))
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(cwd=tmp_path_factory.mktemp("notebook")) as kernel:
        kernel.run("%dist_init -n 2 --ps 1")
        assert "nothing to export" in kernel.fail("%dist_export train.py").error
        yield kernel
        kernel.run("%dist_shutdown")


def run_again(script):
    """What the notebook's last cell wrote, what the script writes, and its output."""
    result = script.with_name("result.json")
    expected = json.loads(result.read_text())
    result.unlink()
    status, output = torchrun(script, 3)
    assert status == 0, output
    return json.loads(result.read_text()), expected, output


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_the_exported_quickstart_takes_the_same_steps(kernel):
    notebook = nbformat.read(Path(ROOT, "notebooks", "01-quickstart.ipynb"), 4)
    for cell in notebook.cells:
        if cell.cell_type == "code" and "%dist_shutdown" not in cell.source:
            kernel.run(cell.source, timeout=300)
    kernel.run(CURVE)
    assert "Not carried over" not in kernel.run("%dist_export quickstart.py").text
    script = Path(kernel.value("__import__('os').getcwd()"), "quickstart.py")
    print(script.read_text())
    found, expected, _ = run_again(script)
    assert found[0] == expected[0] and "ps0" in found[0] and len(found[1][0]) > 400
    torch.testing.assert_close(found[1:], expected[1:], rtol=0, atol=1e-5)


@pytest.mark.slow
def test_optimizers_from_the_notebook_join_and_save_in_the_script(kernel):
    first = kernel.value("len(In)")
    kernel.run("import torch\ntorch.manual_seed(0)\nnet = torch.nn.Linear(4, 3)")
    kernel.run("both = [torch.optim.Adafactor([net.weight]), torch.optim.AdamW([net.bias])]")
    kernel.run("""%%distributed
import json
job = nbdist.distribute(net, both, nbdist.Plan(place={"weight": ("dp", None)}))
with job.join():
    for number in range(2 + rank):
        net(torch.full((2, 4), rank + number + 1.0)).sin().sum().backward()
        for optimizer in both:
            optimizer.step(); optimizer.zero_grad()
if rank == 0:
    json.dump([job.step, net.weight.tolist(), net.bias.tolist()], open("result.json", "w"))
dist.barrier()""")
    kernel.run(f"%dist_export several.py --since {first}")
    found, expected, _ = run_again(Path(kernel.value("__import__('os').getcwd()"), "several.py"))
    assert found == expected and found[0] == 3


@pytest.mark.slow
def test_the_script_repeats_the_notebook_and_says_what_it_left_out(kernel):
    tmp_path = Path(kernel.value("__import__('os').getcwd()"))
    first = kernel.value("len(In)")
    kernel.run(SETUP)
    kernel.run(BUILD)
    kernel.run("steps = 3")
    kernel.run(TRAIN)
    kernel.run("c = nbdist.current()\nc.apply(c.plan().pin('fc1.weight', ('dp', None)))")
    kernel.fail("%%distributed\n1 / 0")
    kernel.run("%%distributed --on ps0\nprint('on the server')")
    kernel.run("%%distributed --background\nimport time\nwhile True: time.sleep(0.01)")
    kernel.run("%dist_interrupt")
    kernel.run("steps = 2\nX = X * 2")
    kernel.run(TRAIN)
    kernel.run('%%rank [0]\nnote = """a\n  b"""')
    kernel.run(REPORT)
    said = kernel.run(f"%dist_export train.py --since {first}").text
    kernel.run(f"%dist_export train.py --since {first}")
    script = (tmp_path / "train.py").read_text()
    (tmp_path / "mine.py").write_text(script.replace("0.01", "0.02"))
    assert "--force" in kernel.fail("%dist_export mine.py").error
    kernel.run(f"%dist_export mine.py --force --since {first + 7}")
    print(script)
    for part in ("--nproc-per-node 3", "failed", "on ps0", "was interrupted", "!echo shell"):
        assert part in said and part in script
    assert "reads `model`, which no cell" in (tmp_path / "mine.py").read_text()
    assert "WIDTH = 6  # of the hidden layer" in script and "# Two layers.\nclass Net" in script
    assert "centre(X)" in script and "unrelated" not in script and "matplotlib" not in script
    assert [file.name for file in (tmp_path / "train.values").iterdir()] == ["y.pt"]

    found, expected, output = run_again(tmp_path / "train.py")
    assert "[trainer1] 5" in output
    torch.testing.assert_close(found[:2], expected[:2], rtol=0, atol=1e-6)
    assert found[2:] == expected[2:] and len(found[0]) == 5


@pytest.fixture
def notebook(cluster, tmp_path, monkeypatch):
    """An in-process shell, whose variables the shared cluster reads."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    from nbdist.cluster.export import Journal
    from nbdist.cluster.shipping import Shipper

    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(config=config, ipython_dir=str(tmp_path))
    shipper = Shipper(shell.user_ns, cluster._holdings)
    monkeypatch.setattr(cluster, "_shipper", shipper)
    monkeypatch.setattr(cluster, "journal", Journal(shell.user_ns, shipper.version))
    forget = "[globals().pop(name, 0) for name in ('a', 'b', 'c', 'f', 'A', 'out')] and 0"
    cluster.gather(forget)
    shell.user_ns["cluster"] = cluster

    def play(*sources):
        """Cells that start with > go to the trainers. Returns the export, and its `out`."""
        for source in sources:
            sent = f"cluster.run({source[1:]!r})" if source[0] == ">" else source
            shell.run_cell(sent, store_history=True)
        export = cluster.export(tmp_path / "train.py")
        print(export.path.read_text())
        seat = types.SimpleNamespace(rank=0, world_size=2, device="cpu", worker_name="trainer0")
        monkeypatch.setitem(vars(nbdist), "init", lambda **_: seat)
        if export.notes:
            return export, None
        return export, runpy.run_path(str(export.path), run_name="__main__")["out"]

    yield play
    cluster.gather(forget)
    shell.cleanup()
    InteractiveShell.clear_instance()


ONES = "import torch\na = torch.ones(2)"
CASES = {
    "redefined": (0, "def f(): return 1", ">out = [f()]", "def f(): return 2", ">out += [f()]"),
    "global read late": (0, "def f(): return a", "a = 2", ">out = [f()]", "a = 3", ">out += [f()]"),
    "older value": (0, ONES, "b = a + 1", "a = a * 5", ">out = a.tolist()", ">out += b.tolist()"),
    "in place": (0, ONES, "a.add_(1)", "for i in range(2): a[i] += i", ">out = a.tolist()"),
    "changed on the workers": (0, "a = [1]", ">a.append(2)", ">out = a"),
    "not sent again": (0, ONES, ">out = a.tolist()", "a.add_(1)", ">out += a.tolist()"),
    "view": (0, ONES, "b = a.view(1, 2)\nb += 1\nfor c in b: c *= 2", ">out = a.tolist()"),
    "in a function": (0, ONES, "def f(x): x -= 3\nf(a)", ">out = a.tolist()"),
    "config": (0, "from types import SimpleNamespace\na = SimpleNamespace(lr=1)", ">out = [a.lr]",
               "a.lr = 2", ">out += [a.lr]"),
    "through a global": (0, "def f():\n    global a\n    a = range(3)", "a = None", "f()",
                         ">out = list(a)"),
    "submodules": (0, "import os.path\nimport xml.dom\nimport xml.sax", ">out = xml.dom.__name__"),
    "star": (0, "from math import *", ">out = floor(pi)"),
    "failed cell": (0, "def f(): return 1", "class A:\n    def m(self): return f()\n1 / 0\n"
                    "def f(): return 2", ">out = A().m()"),
    "pushed": (0, ONES, "cluster.push(b=a, c=0.5)", ">out = (b * c).tolist()"),
    "timed": (0, "import torch\n%time a = torch.ones(2)", ">%time out = a.tolist()"),
    "seeded": (1, "import torch\ntorch.manual_seed(1)\na = torch.rand(2)", ">out = a.tolist()"),
    "random inside": (1, "import random\ndef f(): return {random.random()}", "a = f()", ">out = a"),
    "model": (1, "import torch\nclass A(torch.nn.Linear): pass", "a = A(2, 1)",
              ">out = a.weight.tolist()"),
    "optimizer": (1, "import torch\na = torch.nn.Linear(2, 1)\nb = torch.optim.SGD(a.parameters())",
                  ">out = [a.bias.item()]", ">out += [b.param_groups[0]['params'][1] is a.bias]"),
    "own generator": (0, "import numpy as np\nrng = np.random.default_rng(0)",
                      "b = rng.normal(size=2)\na = rng.normal(size=2)", ">out = a.tolist()"),
    "pulled": (1, "a = None", ">b = {7}", "cluster.pull_into('a', 'b')", ">out = a"),
    "name taken": (1, ">b = 1", "b = range(3)\na = set(b)", ">out = [a, b]"),
    "magic": (1, "a = !echo hi\na = set(a)", ">out = a"),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_the_script_gets_the_values_that_the_workers_got(notebook, cluster, case):
    by_value, *sources = CASES[case]
    export, out = notebook(*sources)
    assert export.notes == ()
    assert out == cluster.pull("out")
    assert bool(export.values) == by_value


def test_values_that_are_gone_are_reported(notebook):
    made = "import torch\na = torch.rand(2)\nb = !echo"
    export, _ = notebook(made, ">out = a.tolist(), len(b)", "del a, b")
    assert len(export.notes) == 2 and "`a` is made anew" in export.notes[0]
    assert "`b`, which In[2] needs, is missing" in export.notes[1]


def test_a_script_without_a_notebook_exports_too(cluster, tmp_path, monkeypatch):
    from nbdist.cluster.export import Journal

    monkeypatch.setattr(cluster, "journal", Journal({}, lambda name: 0))
    cluster.push(rate=0.5)
    cluster.run("model = torch.nn.Linear(2, 2)\njob = nbdist.distribute(model, None, name='a b')")
    plan = nbdist.Plan(place={"weight": ("dp", None)})
    cluster.apply(plan, job="a b")
    text = cluster.export(tmp_path / "train.py").path.read_text()
    assert "rate = 0.5" in text and "name='a b', plan=PLAN_A_B)" in text
    (node,) = [n for n in ast.parse(text).body if ast.unparse(n).startswith("PLAN_A_B =")]
    assert eval(ast.unparse(node.value)) == plan
    with pytest.raises(ValueError, match=r"\.py file"):
        cluster.export(tmp_path / "notebook.ipynb")


@pytest.mark.parametrize(
    ("cell", "exported"),
    [
        ("nbdist.distribute_trainer(t, old)", "nbdist.distribute_trainer(t, PLAN)"),
        ("job = distribute_trainer(t)", "job = distribute_trainer(t, plan=PLAN)"),
        (
            "L.Trainer(strategy=LightningStrategy(old)).fit(m)",
            "L.Trainer(strategy=LightningStrategy(PLAN)).fit(m)",
        ),
    ],
)
def test_a_frameworks_job_gets_the_edited_plan(cell, exported):
    job = types.SimpleNamespace(name="model", version=2, plan=nbdist.Plan())
    assert plans.install(job, [section := plans.Section("", [], cell)], set()) is None
    assert section.code == exported


def test_text_stays_text():
    plan = nbdist.Plan(place={'é"\n)#\\': "ps0", "b'": ("dp",)}, ps_mode="async")
    assert eval(plans.source(plan)) == plan
    assert cells.showing_result("é = 'é'; é  # é") == "é = 'é'; _show(é)  # é"
    assert all(line[0] == "#" for line in cells.comment("a\rb\x0cc\nd").splitlines())
