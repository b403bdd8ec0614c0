"""A cell always ends and says why; variables survive, and the next collective is right."""

import os
import signal

import pytest

SUM = """%%distributed
probe = torch.tensor([10.0 ** rank])
dist.all_reduce(probe)
assert probe.item() == 11, probe
"""
MODELS = {
    "ddp": "model = torch.nn.parallel.DistributedDataParallel(model)",
    "fsdp2": """
from torch.distributed.fsdp import fully_shard
fully_shard(model[0]); fully_shard(model)
""",
    "tensor parallel": """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel as tp
styles = {"0": tp.ColwiseParallel(), "2": tp.RowwiseParallel()}
tp.parallelize_module(model, init_device_mesh("cpu", (2,)), styles)
""",
}
# Every trainer gets the same batch, so that one process gives the reference for all three.
BUILD = """
import torch
def build():
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 6), torch.nn.Tanh(), torch.nn.Linear(6, 3)
    return torch.nn.Sequential(*layers).double()
def prepare(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
def step(model, optimizer, scheduler, before_backward=lambda: None):
    x = torch.linspace(-1, 1, 12).double().view(4, 3) * (scheduler.last_epoch % 3 + 1)
    optimizer.zero_grad()
    loss = (model(x) - x).square().mean()
    before_backward()
    loss.backward(); optimizer.step(); scheduler.step()
def error_after(steps, trained):
    reference = build(); state = prepare(reference)
    for _ in range(steps): step(reference, *state)
    pairs = zip(reference.parameters(), trained.parameters(), strict=True)
    return max((a - b).abs().max().item() for a, b in pairs)
"""


def test_an_exception_releases_the_peer_and_is_reported_first(kernel):
    cell = kernel.fail(
        "%%distributed\nkept = rank\nif rank == 1:\n    print('last words')\n"
        "    raise ValueError('bad batch')\ndist.all_reduce(torch.full((1,), 1000.0))"
    )
    assert cell.error.startswith("WorkerError: trainer1 raised ValueError")
    assert "line 4, in <module>\n    raise ValueError('bad batch')" in cell.error
    assert cell.error.count("File") == 1
    assert cell.text == "[trainer1] last words\n"
    assert [m["msg_type"] for m in cell.messages][-2:] == ["stream", "error"]
    assert kernel.value("c.gather('kept')") == {"trainer0": 0, "trainer1": 1}
    kernel.run(SUM)


@pytest.mark.parametrize("statement", ["def f(:", "raise SystemExit(3)", "%no_such_magic"])
def test_every_kind_of_error_fails_the_cell(kernel, statement):
    assert "The same on trainer" in kernel.fail(f"%%distributed\n{statement}").error
    kernel.run(SUM)


def test_an_exception_stops_a_peer_that_would_run_for_ever(kernel):
    error = kernel.fail("%%distributed\nassert rank == 0\nwhile True: pass").error
    assert "Stopped because of that: trainer0" in error
    kernel.run(SUM)


@pytest.mark.parametrize(
    "code",
    [
        "while True: pass",
        "if rank: time.sleep(600)\ndist.all_reduce(torch.ones(1))",
        "if rank: time.sleep(600)\nelse: dist.recv(torch.ones(1), 1)",
        "while True: dist.all_reduce(torch.ones(1))",
        "await asyncio.sleep(600)",
        "input()",
    ],
)
def test_the_stop_button(kernel, code):
    cell = kernel.send(f"%%distributed\nimport asyncio, time\nmark = {code!r}\nprint('in')\n{code}")
    kernel.until(lambda: "in" in cell.text)
    kernel.interrupt()
    kernel.until(lambda: cell.reply and cell.idle)
    assert cell.reply["ename"] == "KeyboardInterrupt"
    assert "Interrupted on trainer0-1" in cell.text
    assert kernel.value("c.gather('mark')['trainer1']") == code
    kernel.run(SUM + "await asyncio.sleep(0)")


@pytest.mark.parametrize("kind", MODELS)
def test_training_goes_on_after_an_exception_and_an_interrupt(kernel, kind):
    kernel.run(BUILD)
    kernel.run(f"%%distributed\nmodel = build()\n{MODELS[kind]}\nstate = prepare(model)")
    kernel.fail(
        "%%distributed\nstep(model, *state)\nstep(model, *state, lambda: 1 / (1 - rank))\n"
        "dist.barrier()"
    )
    kernel.run("%%distributed --background\nwhile True: step(model, *state)")
    kernel.until(lambda: kernel.value("c.pull('state[1].last_epoch')") > 3)
    # A pull in mid-run sees one step's weights. The scheduler has yet to count that step.
    kernel.run("steps, trained = c.pull('state[1].last_epoch + 1, model')\n%dist_interrupt")
    assert kernel.value("type(trained) is torch.nn.Sequential")
    assert kernel.value("error_after(steps, trained)") < 1e-12
    kernel.run("%%distributed\nfor _ in range(2): step(model, *state)")
    (steps,) = set(kernel.value("c.gather('state[1].last_epoch')").values())
    assert kernel.value(f"error_after({steps}, c.pull('model'))") < 1e-12


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (
            "if rank == 1:\n    dist.all_reduce(torch.ones(3))",
            ["trainer1 waits in all_reduce", "line 2: dist.all_reduce(", "trainer0 has finished"],
        ),
        (
            "dist.recv(torch.ones(1), 1 - rank)",
            ["trainer0 waits in recv", "trainer1 waits in recv", "line 1: dist.recv("],
        ),
        (
            "if rank: dist.barrier()\nelse: dist.all_reduce(torch.ones(3))",
            ["barrier", "all_reduce", "trainer0", "trainer1"],
        ),
    ],
)
def test_a_deadlock_is_diagnosed(kernel, code, expected):
    error = kernel.fail(f"%%distributed\n{code}").error
    assert all(part in error for part in expected), error
    kernel.run(SUM)


def test_a_collective_on_some_ranks_only_is_diagnosed(kernel):
    assert "trainer0 waits in barrier" in kernel.fail("%%rank [0]\ndist.barrier()").error
    kernel.run(SUM)


def test_a_slow_peer_is_no_deadlock_and_neither_is_a_cell_yet_to_come(kernel):
    kernel.run("%%rank [0] --background\ndist.barrier(); dist.barrier()")
    kernel.run("import time; time.sleep(1.3)")
    kernel.run("%%rank [1]\nimport time; dist.barrier(); time.sleep(1.3); dist.barrier()")
    kernel.run("%dist_wait")


def test_a_cell_ends_even_if_a_worker_swallows_the_interrupt(kernel):
    error = kernel.fail(
        "%%distributed\nimport time\nassert rank == 0\n"
        "try: time.sleep(600)\nexcept KeyboardInterrupt: time.sleep(600)"
    ).error
    assert "trainer1 raised AssertionError" in error
    assert "stopping" in kernel.run("%dist_status").text
    kernel.run("%dist_interrupt")
    kernel.run(SUM)


def test_the_dead_are_named_and_replaced_while_survivors_keep_their_variables(kernel):
    before = kernel.value("c.pids")
    cell = kernel.fail(
        "%%distributed\nimport ctypes\nsurvivor = 7\nif rank == 1:\n"
        "    print('going'); ctypes.string_at(0)\ndist.all_reduce(torch.ones(1))"
    )
    assert cell.error.startswith("WorkerError: trainer1 died: it was killed by SIGSEGV")
    assert "[trainer1] going" in cell.text
    assert "line 4" in cell.text
    os.kill(before["ps0"], signal.SIGKILL)
    kernel.until(lambda: "dead: it was killed by SIGKILL" in kernel.run("%dist_status").text)
    assert "%dist_restart" in kernel.fail("%%distributed\nprint('smaller')").error
    assert kernel.value("c.pull('survivor', on=0)") == 7

    assert "trainer1, ps0" in kernel.run("shipped = 5\n%dist_restart").text
    after = kernel.value("c.pids")
    assert [name for name in before if before[name] == after[name]] == ["trainer0"]
    kernel.run(SUM + "assert ('survivor' in dir()) == (rank == 0) and shipped == 5")


@pytest.mark.slow
def test_restart_all_starts_afresh(kernel):
    assert "exited with code 3" in kernel.fail("%%rank [0]\nimport os; os._exit(3)").error
    kernel.run("%%rank [1]\nold = 1")
    kernel.run("%dist_restart --all")
    kernel.run(SUM + "assert 'old' not in dir()")
