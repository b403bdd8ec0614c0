"""The schedule as data, with no cluster: stages overlap, and launching in order can't deadlock."""

import pytest
import torch

from nbdist import spmd
from nbdist.job.survey import survey, target
from nbdist.plan import Workers
from nbdist.spmd.completion import place_of
from nbdist.spmd.pipeline.schedule import StageMessage
from tests.pipeline.staged_zoo import Skips, plan_for


def actions_of(mesh, backward):
    trainers = mesh["pp"] * mesh.get("tp", 1)
    ids = torch.ones(4, 3, dtype=torch.long)
    workers = Workers.of(trainers)
    found = target(
        survey(Skips(), ()), plan_for("skips", mesh), workers, spmd.abstract((ids, ids), {})
    )
    completion = found.completion
    graph, outputs, _ = completion.passes[-1]
    schedules = [completion._schedule(graph, place_of(completion.mesh, r)) for r in range(trainers)]
    return [
        one.backward((outputs,) * trainers).actions if backward else one.forward
        for one in schedules
    ]


def in_one_order(actions):
    """Each trainer's actions, if every transfer blocks both of its ends, as NCCL's may."""
    queues = [list(own) for own in actions]
    while left := sum(map(len, queues)):
        for rank, queue in enumerate(queues):
            if not queue:
                continue
            first = queue[0]
            ends = set(first[:2]) if isinstance(first, StageMessage) else {rank}
            if all(queues[end][:1] == [first] for end in ends):
                for end in ends:
                    queues[end].pop(0)
                yield rank, first
        assert sum(map(len, queues)) < left, "deadlock"


def duration(actions, backward):
    """A microbatch takes 1. A transfer takes no time, but follows those launched before it."""
    compute, stream = [0] * len(actions), [0] * len(actions)
    arrived, started = {}, set()
    for rank, action in in_one_order(actions):
        if isinstance(action, StageMessage):
            ends = action[:2]
            time = max(clock[end] for clock in (compute, stream) for end in ends)
            stream[ends[0]] = stream[ends[1]] = time
            arrived |= {(action.receiver, parcel.target): time for parcel in action.parcels}
            continue
        owner, task = action.owner, action.task
        needed = task.writes if backward else task.reads
        compute[rank] = max(compute[rank], *(arrived.get((rank, (owner, k)), 0) for k in needed), 0)
        compute[rank] += (rank, owner, task.microbatch) not in started
        started.add((rank, owner, task.microbatch))
    return max(compute)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("mesh", [{"pp": 2}, {"pp": 4}, {"tp": 2, "pp": 2}], ids=str)
def test_stages_overlap_as_in_gpipe_and_transfers_pair_up_in_order(mesh, backward):
    assert duration(actions_of(mesh, backward), backward) == 8 + mesh["pp"] - 1
