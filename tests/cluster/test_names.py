"""Values that travel between the notebook and the workers."""

import pytest


def test_classes_functions_imports_and_data_are_sent(kernel):
    kernel.run(
        "import dataclasses, xml.dom.minidom, numpy as np\nfrom math import sqrt\n"
        "SCALE = 3\ndata = np.arange(4.0)\n"
        "def scaled(v): return SCALE * sqrt(v) + rank\n"
        "@dataclasses.dataclass\nclass Base:\n    v: float = 4.0\n"
        "    def get(self): return scaled(self.v)\n"
        "class Child(Base):\n    def get(self): return super().get() + data.sum()"
    )
    kernel.run(
        "%%distributed\nchild = Child(); got = float(child.get())\nxml.dom.minidom.Document;"
    )
    assert kernel.value("c.gather('got')") == {"trainer0": 12.0, "trainer1": 13.0}
    kernel.run("method = Child.get; SCALE = 5")
    kernel.run("%%distributed\ngot = float(Child().get())")
    assert kernel.value("c.pull('got')") == 16.0
    assert kernel.value("(type(c.pull('child')) is Child, Child.get is method)") == (True, True)


def test_a_traceback_shows_the_lines_of_a_notebook_function(kernel):
    kernel.run("def broken():\n    return {}['absent key']")
    error = kernel.fail("%%distributed\nbroken()").error
    assert "]>\", line 2, in broken\n    return {}['absent key']" in error


def test_a_value_is_sent_once_and_again_when_rebound(kernel):
    kernel.run(
        "class Counted:\n    trips = []\n"
        "    def __reduce__(self):\n        self.trips.append(1)\n        return list, ()\n"
        "thing = Counted()"
    )
    for _ in range(2):
        kernel.run("%%distributed\nthing.append(rank)")
    assert kernel.value("(c.gather('thing')['trainer1'], len(Counted.trips))") == ([1, 1], 1)
    kernel.run("thing = Counted()")
    assert kernel.run("%%distributed\nlen(thing)").text == "[trainer0-1] 0\n"


@pytest.mark.parametrize(
    ("definition", "entry"),
    [("config = {'lr': -1.0}", "config['lr']"), ("class Config: lr = -1.0", "Config.lr")],
)
def test_an_edited_config_is_sent_again(kernel, definition, entry):
    kernel.run(definition)
    assert "-1.0" in kernel.run(f"%%distributed\n{entry}").text
    kernel.run(f"{entry} = -2.0")
    assert "-2.0" in kernel.run(f"%%distributed\n{entry}").text


def test_a_rebound_attribute_is_sent_but_using_an_object_sends_nothing(kernel):
    kernel.run(
        "import torch\nclass Data:\n"
        "    @property\n    def total(self): self._asked = True; return 1\n"
        "held = Data(); held.x = torch.arange(50); held.inner = Data(); held.inner.y = [0] * 9000"
    )
    sizes = "%%distributed\nlen(held.x), len(held.inner.y), hasattr(held, 'mark')"
    assert "(50, 9000, False)" in kernel.run(sizes).text
    kernel.run("%%distributed\nheld.mark = 1")
    kernel.run("held.total;")
    assert "(50, 9000, True)" in kernel.run(sizes).text
    kernel.run("held.x = held.x[:10]")
    assert "(10, 9000, False)" in kernel.run(sizes).text
    kernel.run("held.inner.y = held.inner.y[:8000]")
    assert "(10, 8000, False)" in kernel.run(sizes).text
    for value in 1, 2, 3:  # the new tensor may well be where the old one was
        kernel.run(f"held.x = None; held.x = torch.tensor([{value}])")
        assert f"tensor([{value}])" in kernel.run("%%distributed\nheld.x").text


def test_a_model_is_sent_again_only_for_a_new_layer(kernel):
    kernel.run("from torch import nn; stack = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(0.5))")
    kernel.run("%%distributed\nstack.trained = True")
    check = "%%distributed\nhasattr(stack, 'trained')"
    kernel.run("stack.eval().double();")
    assert kernel.run(check).text == "[trainer0-1] True\n"
    kernel.run("stack[1].p = 0.1")
    assert "`%dist_push stack`" in kernel.run(check).text
    assert kernel.run(check).text == "[trainer0-1] True\n"
    kernel.run("stack[0] = nn.Linear(2, 2)")
    assert kernel.run(check).text == "[trainer0-1] False\n"


def test_pulled_expressions_may_have_spaces(kernel):
    kernel.run("%%distributed\ngrid = torch.arange(6).view(2, 3) + 10 * rank; label = 'a  b'")
    kernel.run("%dist_pull w=grid[0, :2] label --on 1 n = grid.sum(dim=0, keepdim=False) - 1")
    assert kernel.value("(w.tolist(), label, n.tolist())") == ([10, 11], "a  b", [22, 24, 26])
    assert "Give the value a name" in kernel.fail("%dist_pull grid[0]").error
    kernel.run("del label")


def test_what_a_worker_has_bound_is_never_replaced(kernel):
    kernel.run("owned = 1; rank = 'not this'")
    kernel.run("%%rank [0]\nowned = owned * 1")
    kernel.run("owned = 2")
    kernel.run("%%distributed\nseen = (rank, owned)")
    assert kernel.value("c.gather('seen')") == {"trainer0": (0, 1), "trainer1": (1, 2)}
    kernel.run("del rank\n%dist_push owned")
    assert kernel.value("c.gather('owned')") == {"trainer0": 2, "trainer1": 2}


def test_an_expression_may_use_notebook_functions_but_a_bare_name_is_the_workers(kernel):
    kernel.run("def double(v): return 2 * v\nonly_here = 1")
    assert kernel.value("c.gather('double(rank)')") == {"trainer0": 0, "trainer1": 2}
    assert "NameError" in kernel.fail("%dist_pull only_here").error


def test_a_pushed_value_outranks_the_notebooks(kernel):
    kernel.run("rate = 0.5; c.push(rate=0.1)")
    assert "0.1" in kernel.run("%%distributed\nrate").text


def test_what_cannot_be_pickled_is_named_but_only_if_it_is_read(kernel):
    kernel.run("import threading; lock = threading.Lock()\ndef uses(): return lock")
    cell = kernel.fail("%%distributed\nprint('ran')\nlock.acquire()")
    assert "`lock`" in cell.error
    assert "pickle" in cell.error
    assert cell.text == ""
    assert "`lock` (lock) can't be sent" in kernel.fail("%%distributed\nuses()").error
    kernel.run("%%distributed\nif rank > 5: uses()\nfor lock in [1]: print(lock)")
    assert "`(i for i in [])`" in kernel.fail("c.pull('(i for i in [])')").error


def test_a_large_value_needs_a_push_which_copies_nothing_in_the_notebook(kernel):
    kernel.run("import numpy as np, resource; big = np.ones(300 * 2**20, np.uint8)")
    assert "%dist_push big" in kernel.fail("%%rank [0]\nbig.sum()").error
    peak = "resource.getrusage(resource.RUSAGE_SELF).ru_maxrss"
    before = kernel.value(peak)
    kernel.run("%dist_push big --on 0")
    assert kernel.value(peak) - before < 100 * 1024
    assert "[trainer0] 2" in kernel.run("%%rank [0]\nbig[-1] += 1\nprint(big[-1]); del big").text
    kernel.run("del big")


@pytest.mark.parametrize("cells", [["net, sgd;"], ["net;", "sgd;"]])
def test_a_notebook_optimizer_updates_the_notebook_model(kernel, cells):
    kernel.run(
        "import torch\nnet = torch.nn.Linear(1, 1); sgd = torch.optim.SGD(net.parameters(), 1)"
    )
    for cell in cells:
        kernel.run(f"%%distributed\n{cell}")
    kernel.run("%%distributed\nnet.bias.sum().backward(); sgd.step()")
    kernel.run("before = net.bias.item()\n%dist_pull net")
    assert kernel.value("before - net.bias.item()") == pytest.approx(1)
    # The pulled copy is not sent back over the one that the optimizer holds.
    kernel.run("%%distributed\nassert sgd.param_groups[0]['params'][1] is net.bias")


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_notebook_dataset_works_in_loader_processes(kernel, start):
    kernel.run(
        "import collections, torch\nOFFSET = 10\nPair = collections.namedtuple('Pair', 'x y')\n"
        "class Numbers(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 4\n"
        "    def __getitem__(self, i): return Pair(i, i + OFFSET)"
    )
    cell = kernel.run(
        "%%rank [0]\nloader = torch.utils.data.DataLoader(Numbers(), 2, num_workers=2, "
        f"multiprocessing_context={start!r})\n[batch.y.tolist() for batch in loader]"
    )
    assert cell.text.endswith("[[10, 11], [12, 13]]\n")


def test_the_notebooks_folder_and_import_path_are_followed(kernel, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "late_module.py").write_text("ANSWER = 42")
    (tmp_path / "note.txt").write_text("here")
    kernel.run(f"import os, sys; home = os.getcwd(); os.chdir('{tmp_path}')")
    kernel.run(f"sys.path.append('{tmp_path}/lib'); import late_module")
    cell = kernel.run("%%distributed\nlate_module.ANSWER, open('note.txt').read()")
    kernel.run("os.chdir(home)")
    assert cell.text == "[trainer0-1] (42, 'here')\n"
