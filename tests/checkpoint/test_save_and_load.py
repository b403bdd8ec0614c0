"""Checkpoints across plans and cluster sizes, and what happens when they are bad."""

import hashlib
import json
import random
import resource
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import nbdist
from nbdist.checkpoint import CheckpointError
from tests.checkpoint.jobs import SPREAD, Run

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

same = partial(torch.testing.assert_close, rtol=0, atol=0)
close = partial(torch.testing.assert_close, rtol=0, atol=1e-9)

TWO_SERVERS = SPREAD.replace(place={**SPREAD.place, "users.weight": ["ps0", "ps1"]})
MIXED = nbdist.Plan(place={"mlp.2.*": "ps", "mlp.0.weight": (None, "dp"), "gain": "trainer1"})


def draws():
    return torch.rand(1).item(), random.random(), np.random.rand()


def train_and_save(plan, folder):
    run = Run(plan)
    run.train(0, 5)
    torch.manual_seed(dist.get_rank())
    run.job.save(folder, {**run.extra, "epoch": 3, "cursor": dist.get_rank()})
    return draws(), run.state(), run.train(5, 9)


def load_and_train(plan, folder):
    run = Run(plan, seed=1)
    run.train(20, 21)
    saved = run.job.load(folder, run.extra)
    facts = (run.job.step, saved.step, saved.extra["epoch"], saved.plan, saved.extra["cursor"])
    return draws(), run.state(), run.train(5, 9), facts


def mean_losses(answers):
    return torch.tensor([answer[2] for answer in answers.values()], dtype=torch.float64).mean(0)


def test_a_checkpoint_loads_under_any_plan_and_in_plain_pytorch(clusters, tmp_path):
    saved = clusters(4, 3).call(train_and_save, TWO_SERVERS, tmp_path)
    uninterrupted = torch.tensor(Run(plan=False).train(0, 9)[5:], dtype=torch.float64)
    close(mean_losses(saved), uninterrupted)
    writers = {path.name.split("-")[2] for path in tmp_path.glob("*.distcp")}
    assert writers >= {"trainer0", "trainer1", "trainer2", "trainer3", "ps0", "ps1"}

    on_servers = nbdist.Plan(place={"*": "ps"}, ps_min_block=4)
    for size, plan in [((4, 3), on_servers), ((4, 3), SPREAD), ((2, 1), MIXED), ((3, 0), None)]:
        loaded = clusters(*size).call(load_and_train, plan, tmp_path)
        close(mean_losses(loaded), uninterrupted)
        for rank, (name, (drawn, state, _, facts)) in enumerate(loaded.items()):
            assert drawn == saved[name][0]
            same(state, saved[name][1])
            assert facts == (5, 5, 3, TWO_SERVERS, rank if size[0] == 4 else 0)

    script = (
        "import sys; sys.modules['nbdist'] = None\n"
        "from torch.distributed.checkpoint.format_utils import dcp_to_torch_save\n"
        "dcp_to_torch_save(sys.argv[1], sys.argv[1] + '/plain.pt')"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    plain = Run(plan=False, seed=2)
    plain.model.load_state_dict(torch.load(tmp_path / "plain.pt", weights_only=False)["model"])
    same(plain.state()[0], saved["trainer0"][1][0])


def fused_attention(folder):
    """Its weight is sharded by heads within each of three segments."""
    layers = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        layer = nn.TransformerEncoderLayer(8, 2, 6, dropout=0.0, batch_first=True)
        before = {name: value.clone() for name, value in layer.state_dict().items()}
        plan = nbdist.Plan(mesh={"tp": 2}, place={"self_attn.in_proj_weight": ("tp", None)})
        job = nbdist.distribute(layer, None, plan, example=(torch.randn(2, 3, 8),))
        job.load(folder) if seed else job.save(folder)
        layers.append((before, job.state_dict()))
    return layers


def test_shards_that_are_not_contiguous(cluster, tmp_path):
    (original, _), (other, loaded) = cluster.call(fused_attention, tmp_path)["trainer1"]
    same(loaded, original)
    dcp.load({"model": other}, checkpoint_id=tmp_path, no_dist=True)
    same(other, original)


def newer(folder):
    """Rewrite the trailer as a later nbdist might."""
    data = (folder / ".metadata").read_bytes()
    manifest, magic = json.dumps({"format": 2}).encode(), data[-18:]
    body = manifest + len(manifest).to_bytes(8, "little")
    (folder / ".metadata").write_bytes(body + hashlib.sha256(body).digest() + magic)


def foreign(folder):
    shutil.rmtree(folder)
    dcp.save({"weight": torch.ones(1)}, checkpoint_id=folder, no_dist=True)


def edit(pattern, change):
    def damage(folder):
        path = max(folder.glob(pattern), key=lambda path: path.stat().st_size)
        path.write_bytes(change(path.read_bytes()))

    return damage


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


DAMAGES = {
    "is truncated to": edit("*-ps0-*", lambda data: data[:-1]),
    "fails its checksum": edit("*-trainer1-*", flip),
    "is missing": lambda folder: next(folder.glob("*-trainer0-*")).unlink(),
    ".metadata is truncated": edit(".metadata", lambda data: data[:100]),
    "truncated or altered": edit(".metadata", flip),
    "holds no checkpoint": lambda folder: (folder / ".metadata").unlink(),
    "does not exist": shutil.rmtree,
    "format 2": newer,
    "nbdist did not write": foreign,
}


class Fussy:
    value = "mine"

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def refusals(root):
    run = Run(MIXED, seed=1)
    run.train(0, 2)
    before, messages = run.state(), []
    fussy = Fussy()
    attempts = [partial(run.job.load, root / str(i), run.extra) for i in range(len(DAMAGES))]
    attempts.append(partial(run.job.load, root / "good", {"absent": fussy}))
    attempts.append(partial(run.job.load, root / "good", {**run.extra, "epoch": fussy}))
    attempts.append(partial(run.job.save, root / str(len(DAMAGES) - 1)))
    attempts.append(partial(run.job.save, root / "good", {"files": (line for line in "ab")}))
    attempts.append(partial(run.job.save, root / f"rank{dist.get_rank()}"))
    for attempt in attempts:
        with pytest.raises(CheckpointError) as caught:
            attempt()
        messages.append(str(caught.value))
        same(run.state(), before)
    losses = run.train(2, 4)
    for options in ({"width": 8}, {"optimizer": torch.optim.Adagrad}):
        with pytest.raises(CheckpointError) as caught:
            (run := Run(MIXED, **options)).job.load(root / "good")
        messages.append(str(caught.value))
    run.job.load(root / "good", weights_only=True)
    weights, step = run.state()[0], run.job.step
    run.train(0, 1)
    return messages, (weights, step), losses


def test_a_bad_checkpoint_leaves_the_job_as_it_was(cluster, tmp_path):
    saved = cluster.call(train_and_save, MIXED, tmp_path / "good")
    for index, damage in enumerate(DAMAGES.values()):
        damage(shutil.copytree(tmp_path / "good", tmp_path / str(index)))
    expected = [
        *DAMAGES,
        "no extra named 'absent'",
        "not subscriptable",
        "Save to another folder",
        "extra['files'] can't be pickled",
        "different folders",
        "its mlp.0.weight has shape (6, 4), not (8, 4)",
        "saved with AdamW, but this job has Adagrad",
    ]
    answers = cluster.call(refusals, tmp_path)
    for messages, loaded, _ in answers.values():
        for message, part in zip(messages, expected, strict=True):
            assert part in message
        same(loaded, (saved["trainer0"][1][0], 0))
    close(mean_losses(answers).tolist(), Run(plan=False, seed=1).train(0, 4)[2:])


def limit_files(size):
    """Writing past the limit fails as on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


@pytest.mark.parametrize("full", ["trainer1", "ps0"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(cluster, tmp_path, full):
    (tmp_path / "notes.txt").write_text("mine")
    cluster.run(
        "from tests.checkpoint.test_save_and_load import *\n"
        f"run = Run(MIXED); run.train(0, 2); run.job.save({str(tmp_path)!r}); run.train(2, 3);"
    )
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    cluster.call(limit_files, 5000, on=full)
    try:
        cluster.run(
            "with pytest.raises(CheckpointError, match='File too large'):\n"
            f"    run.job.save({str(tmp_path)!r})"
        )
    finally:
        cluster.call(limit_files, resource.getrlimit(resource.RLIMIT_FSIZE)[0], on=full)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    cluster.run(f"run.job.save({str(tmp_path)!r})")
    assert before.keys() & {path.name for path in tmp_path.iterdir()} == {".metadata", "notes.txt"}


def test_format_1_still_loads(cluster):
    loaded = cluster.call(load_and_train, None, Path(__file__).with_name("format_1"))
    close(mean_losses(loaded).tolist(), Run(plan=False).train(0, 9)[5:])
