"""The checks run on the trainers, so that only they import the frameworks."""

import time

import pytest


@pytest.fixture
def on_trainers(cluster, tmp_path):
    """``on_trainers("module.check", ...)`` calls that with a shared folder, and the arguments.

    In the background, it returns once the job has logged something.
    """

    def call(name, *args, background=False):
        cell = f"from tests.integrations import {name.partition('.')[0]}\n"
        cell += f"result = {name}({', '.join(map(repr, (str(tmp_path), *args)))})"
        run = cluster.run(cell, background=background)
        while background and not (run.done or ("model" in cluster.jobs() and cluster.logs())):
            time.sleep(0.05)
        return run

    yield call
    # Accelerate keeps its settings for the life of a process.
    cluster.interrupt()
    cluster.run(
        "import sys\nif accelerate := sys.modules.get('accelerate.state'):\n"
        "    accelerate.AcceleratorState._reset_state(True)"
    )
