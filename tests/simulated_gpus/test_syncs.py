"""What counts as a host sync, and how far the host runs ahead without one."""

import pytest
import torch

from tests.gpu.syncs import host_syncs, sync_debug_mode

SYNCING = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x[0]),
    "cpu": lambda x: x.cpu(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "indices on the CPU": lambda x: x[torch.tensor([1])],
    "number put at indices": lambda x: x.__setitem__(x.long(), 1.0),
    "upload": lambda x: torch.tensor([1.0], device="cuda"),
    "pageable upload": lambda x: x.copy_(torch.ones(4), non_blocking=True),
    "pageable download": lambda x: torch.ones(4).copy_(x, non_blocking=True),
    "blocking pinned copy": lambda x: x.copy_(torch.ones(4).pin_memory()),
    "device": lambda x: torch.cuda.synchronize(),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
    "event": lambda x: torch.cuda.current_stream().record_event().synchronize(),
}
NOT_SYNCING = {
    "kernel": lambda x: (x * 2).sum(),
    "fill": lambda x: torch.full((2,), 3.0, device="cuda"),
    "masked fill": lambda x: x.__setitem__(x > 0, 1.0),
    "indices on the GPU": lambda x: x.__setitem__(x.long(), x[x.long()]),
    "pinned upload": lambda x: x.copy_(torch.ones(4).pin_memory(), non_blocking=True),
    "pinned download": lambda x: x.to("cpu", non_blocking=True),
    "peer copy": lambda x: x.to("cuda:1"),
    "query": lambda x: torch.cuda.current_stream().query(),
    "wait": lambda x: torch.cuda.Stream().wait_stream(torch.cuda.current_stream()),
}


@pytest.mark.parametrize("name", [*SYNCING, *NOT_SYNCING])
def test_syncs_are_counted(name):
    x = torch.ones(4, device="cuda")
    with host_syncs() as syncs:
        (SYNCING | NOT_SYNCING)[name](x)
    assert len(syncs) == (name in SYNCING), syncs
    assert all(sync.startswith((__file__, torch.__path__[0])) for sync in syncs)


def test_syncs_on_autograds_thread_warn_and_raise():
    x = torch.ones(4, device="cuda", requires_grad=True)
    x.register_hook(lambda grad: grad * grad.sum().item())
    loss = x[x > 0].sum()
    with host_syncs() as syncs:
        loss.backward()
    assert len(syncs) == 2  # the mask's, from C++, and the hook's
    with sync_debug_mode("error"), pytest.raises(RuntimeError, match="synchronizing CUDA"):
        x.sum().backward()


def test_the_host_runs_ahead_of_a_busy_stream():
    x, other = torch.ones(4, device="cuda"), torch.cuda.Stream()
    torch.cuda._sleep(1_000_000_000)
    total = (x.add_(1) * 3).sum()
    on_host = total.to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    with torch.cuda.stream(other):
        assert torch.ones(2, device="cuda").sum().item() == 2
    assert not event.query()
    assert total.item() == 24 and event.query() and on_host == 24
