"""Python imports this at startup, because scripts/on-simulated-gpus puts its folder on the path."""

import simulated_cuda

simulated_cuda.install()
