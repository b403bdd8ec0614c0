"""`Cluster.check` on GPUs."""

import torch


def test_the_check_passes_and_leaves_the_gpus_as_they_were(real_gpus):
    def state():
        return torch.cuda.get_rng_state().tolist(), torch.cuda.memory_allocated()

    real_gpus.check()  # cuBLAS keeps the workspaces that it makes on first use
    before = real_gpus.call(state, on="*")
    report = real_gpus.check()
    assert report.passed, report
    assert {name for name, one in report.results.items() if one.status == "skipped"} <= {"2-D"}
    assert torch.cuda.get_device_name() in str(report) and "NCCL" in str(report)
    assert real_gpus.call(state, on="*") == before
