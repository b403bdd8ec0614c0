"""Records of which bytes went where, their aggregation and their plots."""

from nbdist.traffic.feed import Feed
from nbdist.traffic.links import KINDS, PHASES, Flow, Label, flows
from nbdist.traffic.prediction import Prediction
from nbdist.traffic.report import Mark, Report
from nbdist.traffic.traffic import Record, Traffic
from nbdist.traffic.units import COLOURS, format_bytes

__all__ = [
    "COLOURS", "KINDS", "PHASES", "Feed", "Flow", "Label", "Mark", "Prediction", "Record", "Report",
    "Traffic", "flows", "format_bytes",
]  # fmt: skip
