"""`nbdist.init` under plain torchrun."""

import textwrap

import pytest

import nbdist
from nbdist.job.script import joining
from nbdist.job.script.joining import Seat
from nbdist.runtime import network
from tests.scripts.launching import TORCHRUN, finish, free_port, start, torchrun

TRAIN = """
import os, sys, torch, torch.distributed as dist, nbdist
from tests.job.plans import PLANS
from tests.job.twins import Twins

run = nbdist.init(ps=1, device="cpu", traffic="traffic.json")
assert run.worker_name == f"trainer{run.rank}" and nbdist.init(ps=1) is run
assert dist.get_world_size() == run.world_size == int(os.environ["WORLD_SIZE"]) == 2
dist.init_process_group()
twins = Twins(PLANS["mixed"])
twins.train(3)
twins.job.apply(PLANS["mixed"].pin("fc1.bias", "trainer1/cpu"))
twins.train(2)
twins.check()
assert not {"IPython", "ipykernel", "zmq", "ipywidgets"} & set(sys.modules)
if run.rank == 0:  # alone, while the other trainer is exiting
    twins.close(twins.ours.model.state_dict(), twins.reference.model.state_dict())
    print("pushed", run.traffic().total(kind="gradient", dst="ps0"))
dist.destroy_process_group()
sys.exit(0)
"""
BRIEF = """
import os, sys, time, torch, nbdist
run = nbdist.init(ps=int(sys.argv[1]), device="cpu", timeout=float(os.environ.get("LIMIT", 600)))
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
nbdist.distribute(model, optimizer)
for step in range(3):
    if run.rank == 1 and step == 1:
        exec(sys.argv[2])
    model(torch.ones(2)).sum().backward()
    optimizer.step()
print("trained on", run.world_size)
"""


def write(folder, code):
    path = folder / "train.py"
    path.write_text(textwrap.dedent(code))
    return path


def check_traffic(folder, output):
    traffic = nbdist.Traffic.load(folder / "traffic.json")
    assert list(traffic.workers) == ["trainer0", "trainer1", "ps0"]
    # In each step, each trainer pushes the float64 gradient of a 6 x 6 weight.
    weight = "attention.out_proj.weight"
    assert traffic.total(kind="gradient", dst="ps0", tensor=weight) == 5 * 2 * 36 * 8
    assert f"pushed {traffic.total(kind='gradient', dst='ps0')}" in output


def two_nodes(script, sizes):
    common = [*TORCHRUN, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    nodes = [
        start(
            [*common, "--node-rank", node, "--nproc-per-node", size, script],
            script.parent,
            NBDIST_SECRET="a secret for the tests only",
            TMPDIR=str(script.parent),
        )
        for node, size in enumerate(sizes)
    ]
    return [finish(node) for node in nodes]


@pytest.mark.slow
def test_a_script_on_two_nodes_matches_ddp_and_leaves_only_its_traffic(tmp_path):
    results = two_nodes(write(tmp_path, TRAIN), (1, 2))
    assert [status for status, _ in results] == [0, 0], results
    check_traffic(tmp_path, results[0][1])
    assert not list(tmp_path.glob("nbdist-*"))


def test_nodes_with_different_secrets_are_told_so():
    cards = [{"nonce": "n", "proof": network.derive(one, "proof n").hex()} for one in (b"a", b"b")]
    with pytest.raises(PermissionError, match="Rank 1 has a different secret"):
        joining._compare_secrets(b"a", cards, 0)


@pytest.mark.parametrize(
    ("servers", "mishap", "message"),
    [(1, "1 / 0", "ZeroDivisionError"), (0, "sys.exit(0)", "trainer1 has")],
)
@pytest.mark.slow
def test_a_trainer_that_leaves_early_ends_the_run(tmp_path, servers, mishap, message):
    status, output = torchrun(write(tmp_path, BRIEF), 2 + servers, servers, mishap)
    assert status != 0 and message in output and "trained on" not in output, output


@pytest.mark.parametrize(
    ("mishap", "env", "message"),
    [
        ("torch.distributed.barrier()", {}, "trainer1 waits in barrier for trainer0"),
        ("torch.distributed.barrier()", {"NBDIST_BACKEND": "gloo"}, "Deadlock"),
        ("time.sleep(600)", {"LIMIT": "8"}, "That has lasted 8 seconds"),
    ],
    ids=["deadlock", "deadlock-gloo", "hang"],
)
@pytest.mark.slow
def test_a_hang_in_mid_run_ends_the_script(tmp_path, mishap, env, message):
    status, output = torchrun(write(tmp_path, BRIEF), 2, 0, mishap, **env)
    assert status != 0 and message in output and "trained on" not in output, output


@pytest.mark.parametrize("timeout", [0, -1, "10", float("nan")])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(ValueError, match="timeout is a number of seconds"):
        nbdist.init(timeout=timeout)


@pytest.mark.slow
def test_a_script_runs_alone_without_torchrun(tmp_path):
    status, output = finish(start([TORCHRUN[0], write(tmp_path, BRIEF), 0, "pass"]))
    assert status == 0 and "trained on 1" in output, output


def test_init_in_a_cell_starts_nothing(cluster):
    assert cluster.gather("nbdist.init(ps=1).rank") == {"trainer0": 0, "trainer1": 1}
    with pytest.raises(nbdist.WorkerError, match="Start with --ps 2"):
        cluster.run("nbdist.init(ps=2)")


def seats(hosts, each, servers):
    return [Seat(rank, hosts * each, rank % each, each, servers) for rank in range(hosts * each)]


@pytest.mark.parametrize(
    ("options", "count", "expected"),
    [
        ((None, (), ()), 0, ["cpu"] * 6),
        ((None, (), ()), 4, ["cuda:0", "cuda:1", "cuda:2", "cuda:0", "cpu", "cpu"]),
        ((None, (), ()), 1, ["cuda:0"] * 4 + ["cpu"] * 2),
        ((None, (), (0,)), 4, ["cuda:1", "cuda:2", "cuda:3", "cuda:1", "cuda:0", "cuda:0"]),
        ((None, (3, 1), (0, 2)), 4, ["cuda:3", "cuda:1", "cuda:3", "cuda:3", "cuda:0", "cuda:2"]),
        (("cpu", (), (1,)), 2, ["cpu"] * 4 + ["cuda:1"] * 2),
    ],
)
def test_devices_are_dealt_on_each_host(options, count, expected):
    everyone = seats(2, 3, servers=2)
    assert [seat.name for seat in everyone][3:] == ["trainer3", "ps0", "ps1"]
    assert [seat.device(*options, count) for seat in everyone] == expected


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Seat.read({}, 1), "--nproc-per-node 3"),
        (lambda: Seat.read({}, -1), "number of servers"),
        (lambda: Seat.read({"RANK": "0", "WORLD_SIZE": "2"}, 0), "LOCAL_RANK"),
        (lambda: Seat.read({}, 0).device("cuda", (), (), 0), "needs a GPU"),
        (lambda: Seat.read({}, 0).device(None, (2,), (), 2), "no GPU 2"),
        (lambda: Seat.read({}, 0).device("cpu", (0,), (), 2), "contradict"),
    ],
)
def test_mistakes_name_their_remedy(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_the_secret_is_made_once_and_kept_private(tmp_path, monkeypatch):
    path = tmp_path / "new" / "secret"
    monkeypatch.delenv("NBDIST_SECRET", raising=False)
    monkeypatch.setenv("NBDIST_SECRET_FILE", str(path))
    with pytest.raises(ValueError, match="same secret"):
        network.read_secret()
    assert network.read_secret(create=True) == network.read_secret(create=True)
    assert path.stat().st_mode & 0o777 == 0o600 and list(path.parent.iterdir()) == [path]
    path.chmod(0o644)
    with pytest.raises(ValueError, match="chmod 600"):
        network.read_secret()
    monkeypatch.setenv("NBDIST_SECRET", "short")
    with pytest.raises(ValueError, match="fewer than 16"):
        network.read_secret()
