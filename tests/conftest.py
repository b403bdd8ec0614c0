"""Clusters that tests share, since each takes seconds to start."""

import contextlib

import pytest

import nbdist

# Workers collect garbage after each failure and each replaced job. Most of that time goes to the
# objects of large libraries, which never become garbage, so shared workers set those aside.
FREEZE_IMPORTS = """
import gc, sys
if len(sys.modules) > globals().get("_frozen_modules", 0) + 200:
    gc.collect()
    gc.freeze()
    _frozen_modules = len(sys.modules)
"""


def warm_up(cluster):
    """Import what the first optimizer would."""
    cluster.run("import gc; gc.disable(); import torch._dynamo; gc.enable()", on="*")
    cluster.run(FREEZE_IMPORTS, on="*")


def tidy(cluster):
    """Leave a shared cluster idle, whole and without jobs, or else shut it down."""
    try:
        cluster.interrupt()
        cluster.restart()
        with contextlib.suppress(nbdist.WorkerError):
            cluster.wait(30)
        cluster.run("import nbdist; nbdist.job.close_all()")
        cluster.run(FREEZE_IMPORTS, on="*")
    except Exception:
        cluster.shutdown()


def start(workers, ps, backend):
    """A cluster whose trainers talk by ``backend``, so that no run can test another by mistake."""
    on_gpu = backend == "nccl"
    cluster = nbdist.Cluster(workers, ps, device="cuda" if on_gpu else "cpu", namespace={})
    used = cluster.gather(f"nbdist.comm.world().backend({on_gpu}), device.type == 'cuda'")
    assert set(used.values()) == {(backend, on_gpu)}
    warm_up(cluster)
    return cluster


@pytest.fixture(scope="session")
def cluster_cache():
    cache = {}
    yield cache
    for cluster in cache.values():
        cluster.shutdown()


@pytest.fixture
def clusters(cluster_cache, pytestconfig):
    """``clusters(workers, ps)`` gives a shared cluster. Prefer the sizes (2, 1), (4, 3), (3, 0)."""
    used = set()

    def get(workers=2, ps=0):
        size = (workers, ps)
        if size not in cluster_cache or cluster_cache[size].closed:
            cluster_cache[size] = start(workers, ps, pytestconfig.getoption("--backend"))
        used.add(cluster_cache[size])
        return cluster_cache[size]

    yield get
    for cluster in used:
        tidy(cluster)


@pytest.fixture
def cluster(clusters):
    """Two trainers and a server. Variables last from test to test; jobs do not."""
    return clusters(2, 1)
