"""Each kind of race raises, and its correct form does not."""

import pytest
import torch


def finished(*size):
    x = torch.ones(*size, device="cuda")
    torch.cuda.synchronize()
    return x


def wait_event(main, side):
    event = torch.Event("cuda")
    event.record(main)
    side.wait_event(event)


def through_a_third(main, side):
    third = torch.cuda.Stream()
    third.wait_stream(main)
    side.wait_stream(third)


ORDERINGS = {
    "wait_stream": lambda main, side: side.wait_stream(main),
    "wait_event": wait_event,
    "through a third": through_a_third,
    "host sync": lambda main, side: main.synchronize(),
    "query": lambda main, side: main.record_event().query(),
}
USES = {"read": torch.sum, "write": torch.Tensor.zero_}


@pytest.mark.parametrize("uses", ["write, read", "read, write", "write, write"])
@pytest.mark.parametrize("make", [torch.cuda.Stream, lambda: torch.Stream("cuda")])
def test_two_streams_race_without_an_event(uses, make):
    (first, second), x = (USES[use] for use in uses.split(", ")), finished(4)
    first(x)
    with make(), pytest.raises(RuntimeError, match="stream race"):
        second(x)


@pytest.mark.parametrize("name", ORDERINGS)
def test_an_ordering_covers_only_earlier_work(name):
    x, y, main, side = finished(4), finished(4), torch.cuda.current_stream(), torch.cuda.Stream()
    x.add_(1)
    ORDERINGS[name](main, side)
    y.add_(1)
    with torch.cuda.stream(side):
        assert x.sum().item() == 8
        with pytest.raises(RuntimeError, match="stream race"):
            y.sum()


def test_streams_may_share_reads_and_write_different_columns():
    x, y = finished(4, 4), finished(4)
    x[:, :2].add_(y[:2])
    with torch.cuda.stream(torch.cuda.Stream()):
        x[:, 2:].add_(y[:2])
        with pytest.raises(RuntimeError, match="stream race"):
            x[3, 1].sum()


def test_a_kernels_own_result_races_too():
    y = torch.nn.functional.layer_norm(finished(4), [4])
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError, match="stream race"):
        y.sum()


@pytest.mark.parametrize("remedy", [None, "record_stream", "wait before", "wait after"])
def test_freed_memory_is_reused_while_another_stream_reads_it(remedy):
    x, main, side = finished(4), torch.cuda.current_stream(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        x.sum()
    if remedy == "record_stream":
        x.record_stream(side)
    if remedy == "wait before":
        main.wait_stream(side)
    del x
    if remedy == "wait after":
        main.wait_stream(side)
    if remedy:
        assert torch.ones(4, device="cuda").sum() == 4
    else:
        with pytest.raises(RuntimeError, match="record_stream"):
            torch.ones(4, device="cuda")


def test_autograd_orders_its_own_streams_and_devices():
    x, main, side = finished(4).requires_grad_(), torch.cuda.current_stream(), torch.cuda.Stream()
    doubled = x * 2
    side.wait_stream(main)
    with torch.cuda.stream(side):
        squared = doubled.square()
    main.wait_stream(side)
    (squared + doubled).to("cuda:1").sum().backward()
    assert x.grad.tolist() == [10] * 4


def test_a_download_is_not_there_until_the_host_has_synchronized():
    x = finished(4)
    on_host = x.to("cpu", non_blocking=True)
    event, array = torch.cuda.current_stream().record_event(), on_host[:2].numpy()
    assert on_host.is_pinned() and array[0] != array[0]
    on_host.sum()
    with pytest.raises(RuntimeError, match="host read pinned memory in aten::sum"):
        event.synchronize()
    event.synchronize()
    assert on_host.sum() == 4 and array[0] == 1


@pytest.mark.parametrize("write", [torch.Tensor.zero_, lambda x: x.numpy().fill(0)])
def test_the_host_may_not_overwrite_an_upload(write):
    pinned = torch.ones(2, 4).pin_memory()
    x = pinned[0].to("cuda", non_blocking=True)
    assert pinned.sum() == 8
    write(pinned[1])
    torch.cuda.synchronize()
    write(pinned[0])  # the copy has finished
    pinned.fill_(1)
    x.copy_(pinned[0], non_blocking=True)
    write(pinned[0])
    with pytest.raises(RuntimeError, match="host wrote pinned memory"):
        torch.cuda.synchronize()


def test_a_stream_may_pass_data_through_pinned_memory():
    x, pinned = finished(4), torch.empty(4, pin_memory=True)
    for _ in range(2):
        pinned.copy_(x * 2, non_blocking=True)
        x.copy_(pinned, non_blocking=True)
    assert x.tolist() == pinned.tolist() == [4] * 4


def test_registered_memory_is_pinned():
    x, runtime = torch.zeros(4), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(x.data_ptr(), x.nbytes, 0))
    assert x.is_pinned()
    x.copy_(finished(4), non_blocking=True)
    torch.cuda.check_error(runtime.cudaHostUnregister(x.data_ptr()))
    assert not x.is_pinned() and x.sum() == 4


def test_an_event_is_timed_when_its_stream_reaches_it():
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    before.record()
    torch.cuda._sleep(300_000_000)
    after.record()
    after.synchronize()
    assert before.elapsed_time(after) >= 300
