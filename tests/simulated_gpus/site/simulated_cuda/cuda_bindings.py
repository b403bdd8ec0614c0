"""What a CUDA build adds to ``torch._C``. PyTorch's own ``torch.cuda`` then runs on top of it."""

import uuid
from types import SimpleNamespace

import _simulated_cuda as native
import torch

CUDA = 1  # c10::DeviceType
# torch.cuda imports these: graphs, memory pools and pluggable allocators.
NOT_SIMULATED = (
    "_CUDAGraph", "_graph_pool_handle", "_MemPool", "_cuda_CUDAAllocator", "_cuda_releasePool",
    "_cuda_beginAllocateToPool", "_cuda_beginAllocateCurrentThreadToPool",
    "_cuda_endAllocateToPool",
)  # fmt: skip


class StreamBase(torch._C.Stream):
    priority = 0

    def __new__(cls, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", native.current_device()))

    @property
    def cuda_stream(self):
        return self.stream_id

    @staticmethod
    def priority_range():
        return 0, -1


class EventBase(torch._C.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        self = super().__new__(cls, "cuda", blocking=blocking)
        # torch.Event's elapsed_time refuses instances of its subclasses.
        self.timer = torch._C.Event("cuda", enable_timing=True) if enable_timing else None
        return self

    def record(self, stream):
        super().record(stream)
        if self.timer is not None:
            self.timer.record(stream)

    def elapsed_time(self, other):
        if self.timer is None or other.timer is None:
            raise ValueError("Both events must be created with enable_timing=True.")
        return self.timer.elapsed_time(other.timer)

    @property
    def cuda_event(self):
        return self.event_id


def device_count():
    return len(native.visible_devices())


def device_properties(index):
    return SimpleNamespace(
        name="Simulated GPU",
        major=9,
        minor=0,
        multi_processor_count=1,
        total_memory=native.memory_info(index)[1],
        uuid=uuid.UUID(int=native.visible_devices()[index]),
    )


def initialise():
    if not device_count():
        raise RuntimeError("No CUDA GPUs are available")
    torch.cuda.default_generators = tuple(map(native.default_generator, range(device_count())))
    torch.cuda._get_device_properties = device_properties


def exchange_device(index):
    if index < 0:
        return -1
    torch.cuda.init()
    before = native.current_device()
    native.set_device(index)
    return before


def set_stream(stream_id, device_index, device_type):
    native.set_device(device_index)
    native.set_stream(device_index, stream_id)


def host_register(address, size, flags):
    native.pin(address, size)
    return 0


def host_unregister(address):
    native.synchronize()
    native.unpin(address)
    return 0


def not_simulated(name):
    def refuse(self, *args, **kwargs):
        raise NotImplementedError(f"Simulated GPUs have no {name}.")

    return type(name, (), {"__init__": refuse})


def install():
    C = torch._C
    vars(C).update({name: not_simulated(name) for name in NOT_SIMULATED})
    vars(C).update(
        _has_cuda=True,
        _CudaStreamBase=StreamBase,
        _CudaEventBase=EventBase,
        _cudart=SimpleNamespace(
            cudaError=SimpleNamespace(success=0),
            cudaMemGetInfo=native.memory_info,
            cudaHostRegister=host_register,
            cudaHostUnregister=host_unregister,
        ),
        _cuda_init=initialise,
        _cuda_isInBadFork=lambda: False,
        _cuda_getArchFlags=lambda: None,
        _cuda_getDeviceCount=device_count,
        _cuda_getDevice=native.current_device,
        _cuda_setDevice=exchange_device,
        _cuda_exchangeDevice=exchange_device,
        _cuda_maybeExchangeDevice=lambda index: exchange_device(index),  # Dynamo needs two
        _cuda_hasPrimaryContext=lambda index: True,
        _cuda_canDeviceAccessPeer=lambda index, peer: index != peer,
        _cuda_getCurrentStream=lambda index: (native.current_stream_id(index), index, CUDA),
        _cuda_getCurrentRawStream=native.current_stream_id,
        _cuda_getDefaultStream=lambda index: (0, index, CUDA),
        _cuda_setStream=set_stream,
        _cuda_isCurrentStreamCapturing=lambda: False,
        _cuda_synchronize=native.synchronize,
        _cuda_sleep=native.sleep,
        _cuda_get_sync_debug_mode=native.sync_debug_mode,
        _cuda_set_sync_debug_mode=native.set_sync_debug_mode,
        _cuda_getAllocatorBackend=lambda: "native",
        _cuda_emptyCache=lambda: None,
        _cuda_memoryStats=C._accelerator_getDeviceStats,
        _cuda_resetPeakMemoryStats=C._accelerator_resetPeakStats,
        _cuda_resetAccumulatedMemoryStats=C._accelerator_resetAccumulatedStats,
        _cuda_getMemoryFraction=native.memory_fraction,
        _cuda_setMemoryFraction=native.set_memory_fraction,
    )
