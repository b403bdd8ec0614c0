"""Training frameworks on a job. Only `lightning_strategy` imports its framework.

`nbdist.compat.frameworks` calls the ``patch`` functions here as a trainer imports each framework.
"""
