"""`Cluster.check` passes on a sound cluster, fails on planted faults, and leaves no trace."""

import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import nbdist

TWINS = "from tests.job.twins import *\nfrom tests.job.plans import PLANS\n"


def with_status(report, status):
    return {name for name, outcome in report.results.items() if outcome.status == status}


def random_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def traces(cluster):
    traffic = cluster.traffic()
    return (
        cluster.jobs(),
        cluster.job_info(),
        list(cluster.journal.entries),
        cluster.gather("sorted(globals())", on="*"),
        cluster.call(random_states, on="*"),
        random_states(),
        (traffic.total(), traffic.marks),
    )


@pytest.fixture
def plant(cluster):
    """Replace a name on the trainers by ``lambda real, *args, **kwargs: ...``, for one test."""
    cluster.run("import time, unittest.mock")

    def patch(name, function):
        cluster.run(
            f"unittest.mock.patch({name!r}, (lambda real: lambda *args, **kwargs: "
            f"({function})(real, *args, **kwargs))({name})).start()"
        )

    yield patch
    cluster.run("unittest.mock.patch.stopall()")


def test_every_check_passes_where_all_are_possible(clusters):
    report = clusters(4, 3).check()
    assert report.passed, report
    assert with_status(report, "passed") == {
        "workers", "torch.distributed", "replicated", "ZeRO-3", "tensor-parallel", "2-D",
        "servers", "remote module", "dynamic table", "live move", "recovery", "bandwidth",
    }  # fmt: skip
    for text in str(report), report._repr_html_():
        assert all(word in text for word in (torch.__version__, "trainer3", "ps2", "B/s", "gloo"))


def test_what_a_cluster_lacks_is_skipped(clusters):
    report = clusters(3, 0).check()
    assert report.passed, report
    assert with_status(report, "skipped") == {"2-D", "servers"}


def test_a_job_and_the_records_are_left_alone(cluster):
    cluster.run(TWINS + "twins = Twins(PLANS['mixed'])\ntwins.train(2)")
    with pytest.raises(nbdist.WorkerError):
        cluster.run("assert rank == 1, 'mine'")
    before = traces(cluster)
    report = cluster.check()
    assert report.passed and report.results["recovery"].status == "passed", report
    assert traces(cluster) == before
    error = "str(nbdist.worker.parts.this_worker().tasks.last_error)"
    assert cluster.pull(error) == "mine"
    cluster.run("twins.train(1)\ntwins.check()")
    assert cluster.traffic().select(step=2).total() > 0
    assert cluster.job_info().step == 3


def test_pending_gradients_are_kept_by_skipping_the_recovery(cluster):
    cluster.run(
        TWINS + "twins = Twins(PLANS['mixed'])\ntwins.both(lambda s: loss_of(s.call, 9).backward())"
    )
    report = cluster.check()
    assert report.passed and with_status(report, "skipped") == {"2-D", "recovery"}, report
    assert "job 'model'; call zero_grad()" in report.results["recovery"].detail
    cluster.run("twins.train(1)\ntwins.check()")


def test_a_wrong_gradient_fails_the_placements_that_have_it(cluster, plant):
    plant(
        "nbdist.comm.Group.reduce_scatter",
        "lambda real, group, out, whole, *rest: real(group, out, whole.mul_(1.001), *rest)",
    )
    report = cluster.check()
    assert not report.passed
    assert {"ZeRO-3", "live move"} <= with_status(report, "failed")
    assert {"servers", "torch.distributed"} <= with_status(report, "passed")
    assert "differs from DDP by" in str(report) and "please report this" in str(report)


def test_a_link_that_corrupts_sums_is_told_from_a_fault_of_nbdist(cluster, plant):
    plant("torch.distributed.all_reduce", "lambda real, x: (real(x), x[-1].mul_(torch.nan))")
    report = cluster.check()
    assert with_status(report, "failed") == {"torch.distributed"}
    assert "NCCL_P2P_DISABLE" in str(report)


def test_a_hang_ends_in_a_report(cluster, plant):
    plant("torch.distributed.all_reduce", "lambda real, x: time.sleep(600)")
    cluster.run("import nbdist.worker.probes", on="*")
    report = cluster.check(timeout=3)
    assert report.results["torch.distributed"].detail == "no end within 3 s"
    assert report.results["replicated"].status == "skipped"
    cluster.run("dist.barrier()")


def test_an_error_is_shown_as_text_and_secrets_are_not(cluster, plant):
    text = f"<img src=x> $a$ {Path.home()}/data"
    plant("torch.distributed.all_reduce", f"lambda real, x: open({text!r})")
    settings = {"NBDIST_SECRET": "hush", "HF_TOKEN": "hush", "NCCL_ODD": "<i>"}
    cluster.run(f"import os\nunittest.mock.patch.dict(os.environ, {settings}).start()")
    report = cluster.check()
    page = report._repr_html_()
    assert "FileNotFoundError" in report.results["torch.distributed"].detail
    assert "<img src=x> $a$ ~/data" in str(report) and "NCCL_ODD=<i>" in str(report)
    assert not any(word in page for word in ("<img", "<i>", "$a$", "hush", f"{Path.home()}/"))


def test_a_busy_cluster_is_not_disturbed(cluster):
    run = cluster.run("import time\ntime.sleep(60)", on="ps0", background=True)
    with pytest.raises(nbdist.BusyError, match="dist_wait"):
        cluster.check()
    assert not run.done
    with pytest.raises(ValueError, match="timeout"):
        cluster.check(timeout=0)


def test_the_stop_button_keeps_pending_gradients(cluster):
    def press():
        while "%dist_check" not in cluster.jobs():
            time.sleep(0.005)
        os.kill(os.getpid(), signal.SIGINT)

    cluster.run(
        TWINS + "twins = Twins(PLANS['mixed'])\ntwins.both(lambda s: loss_of(s.call, 9).backward())"
    )
    before = traces(cluster)
    threading.Thread(target=press, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        cluster.check()
    assert traces(cluster) == before
    cluster.run("twins.train(1)\ntwins.check()")
    assert cluster.traffic().total() > before[-1][0]


@pytest.mark.slow
def test_one_trainer_and_then_a_dead_server():
    with nbdist.Cluster(1, 1, device="cpu", namespace={}) as cluster:
        cluster.run("torch.set_grad_enabled(False)\ntorch.set_default_dtype(torch.bfloat16)")
        report = cluster.check()
        assert report.passed, report
        assert with_status(report, "skipped") == {"ZeRO-3", "tensor-parallel", "2-D", "bandwidth"}
        with pytest.raises(nbdist.WorkerError):
            cluster.run("import os; os._exit(3)", on="ps0")
        report = cluster.check()
        assert with_status(report, "failed") == {"workers"}
        assert "%dist_restart" in str(report) and torch.__version__ in str(report)
        cluster.restart()
        assert cluster.check().passed


def test_the_magic_shows_the_report(kernel):
    (shown,) = kernel.run("%dist_check").displays
    assert "Cluster check: passed" in shown["text/plain"] and "<table" in shown["text/html"]
    assert "positive number of seconds" in kernel.fail("%dist_check --timeout -1").error
