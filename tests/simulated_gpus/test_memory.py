"""The memory statistics and the limit."""

import pytest
import torch

MIB = 2**20


def allocate(size, device=0):
    return torch.empty(size, dtype=torch.uint8, device=device)


def test_statistics_are_for_each_device():
    before = [torch.cuda.memory_allocated(device) for device in range(2)]
    torch.cuda.reset_peak_memory_stats(1)
    kept = allocate(1, device=1)
    allocate(MIB, device=1)
    assert torch.cuda.memory_allocated(0) == before[0]
    assert torch.cuda.memory_allocated(kept.device) == before[1] + 512
    assert torch.cuda.max_memory_allocated(1) == before[1] + 512 + MIB
    torch.cuda.reset_peak_memory_stats(1)
    assert torch.accelerator.max_memory_allocated(1) == before[1] + 512
    free, total = torch.cuda.mem_get_info(1)
    assert total - free == torch.cuda.memory_reserved(1) == before[1] + 512


def test_the_limit_raises_out_of_memory():
    total = torch.cuda.get_device_properties(0).total_memory
    with pytest.raises(torch.OutOfMemoryError):
        allocate(total + 1)
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 3 * MIB) / total)
    try:
        held = allocate(2 * MIB)
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            held + 1
        allocate(2 * MIB, device=1)
        del held
        allocate(2 * MIB)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_new_memory_is_nan():
    assert torch.empty(4, device="cuda").isnan().all()


def test_a_storage_can_be_freed_and_grown_again():
    x = torch.ones(MIB // 4, device="cuda")
    before = torch.cuda.memory_allocated()
    x.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == before - MIB
    with pytest.raises(RuntimeError, match="storage was freed"):
        x.zero_()
    x.untyped_storage().resize_(MIB)
    assert x.fill_(2).resize_(MIB)[: MIB // 4].mean() == 2
