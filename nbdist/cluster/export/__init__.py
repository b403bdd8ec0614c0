"""Turning what a cluster has run into a script for ``torchrun``."""

from nbdist.cluster.export.journal import Journal
from nbdist.cluster.export.writing import Export, export

__all__ = ["Export", "Journal", "export"]
