"""Parameters that servers hold, as a job's trainers see them."""

from nbdist.job.served.store import ServedStore

__all__ = ["ServedStore"]
