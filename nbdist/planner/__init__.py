"""Predict what a plan would do, and search for a good one, without a cluster."""

from nbdist.planner.api import autoplan, explain, search
from nbdist.planner.explanation import Explanation
from nbdist.planner.hardware import Hardware
from nbdist.planner.moves import move_bytes
from nbdist.planner.searching import Candidate, Search
from nbdist.planner.stages import StageEstimate
from nbdist.planner.study import Study, study_job
from nbdist.planner.timing import StepTime

__all__ = [
    "Candidate",
    "Explanation",
    "Hardware",
    "Search",
    "StageEstimate",
    "StepTime",
    "Study",
    "autoplan",
    "explain",
    "move_bytes",
    "search",
    "study_job",
]
