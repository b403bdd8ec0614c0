// The interfaces through which PyTorch's device-neutral C++ reaches CUDA: autograd, futures,
// torch.Stream, torch.Event and torch.accelerator.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "generators.h"
#include "memory.h"

namespace sim {

struct GpuGuard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using DeviceIndex = c10::DeviceIndex;
  using Stream = c10::Stream;

  struct Event {
    Clock clock;
    std::shared_ptr<Time::time_point> reached;  // only with timing
  };

  static Event read(void* event) {
    Lock lock;
    return event ? *static_cast<Event*>(event) : Event();
  }

  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return visible_devices().size(); }
  Device getDevice() const override { return cuda_device(); }
  void setDevice(Device to) const override { current_device = cuda_device(to.index()).index(); }

  void uncheckedSetDevice(Device to) const noexcept override {
    if (to.has_index()) current_device = to.index();
  }

  Device exchangeDevice(Device to) const override {
    Device before = getDevice();
    setDevice(to);
    return before;
  }

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override { return stream_with_id(device, 0); }
  Stream getNewStream(Device device, int) const override { return new_stream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return pooled_stream(device);
  }

  Stream exchangeStream(Stream to) const override {
    Stream before = current_stream(to.device());
    current_stream_ids[before.device_index()] = to.id();
    return before;
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag flag) const override {
    Lock lock;
    if (!*event) *event = new Event;
    Clock point = timeline.record(stream);
    bool timed = flag == c10::EventFlag::BACKEND_DEFAULT;
    *static_cast<Event*>(*event) = {point, timed ? timeline.stamp(point) : nullptr};
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }

  void block(void* event, const Stream& stream) const override {
    timeline.wait(stream, read(event).clock);
  }

  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    Lock lock;
    Event first = read(start), last = read(end);
    TORCH_CHECK(first.reached && last.reached, "Both events must be recorded, with timing.");
    TORCH_CHECK(
        timeline.finished(first.clock) && timeline.finished(last.clock),
        "Both events must be completed before calculating elapsed time.");
    return (*last.reached - *first.reached) / 1.0ms;
  }

  bool queryEvent(void* event) const override { return timeline.query(read(event).clock); }

  bool queryStream(const Stream& stream) const override {
    return timeline.query(timeline.record(stream));
  }

  void synchronizeEvent(void* event) const override {
    timeline.count_sync("Event.synchronize");
    timeline.synchronize(read(event).clock);
  }

  void synchronizeStream(const Stream& stream) const override {
    timeline.count_sync("Stream.synchronize");
    timeline.synchronize(timeline.record(stream));
  }

  void synchronizeDevice(DeviceIndex device) const override {
    timeline.count_sync("synchronize");
    timeline.synchronize(timeline.record_device(cuda_device(device).index()));
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    gpu_allocator.recordStream(data, stream);
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, GpuGuard);

}  // namespace sim

namespace at {

// PyTorch looks for this name, once: the library must be loaded before `torch._C`.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}

  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return deviceCount() > 0; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  std::string showConfig() const override { return "  - Simulated CUDA\n"; }
  int getNumGPUs() const override { return deviceCount(); }
  DeviceIndex deviceCount() const override { return sim::visible_devices().size(); }
  DeviceIndex getCurrentDevice() const override { return sim::current_device; }
  Allocator* getCUDADeviceAllocator() const override { return &sim::gpu_allocator; }
  Allocator* getPinnedMemoryAllocator() const override { return &sim::pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return sim::is_pinned(data); }

  Device getDeviceFromPtr(void* data) const override {
    auto block = sim::block_at(data);
    TORCH_CHECK(block && block->stream, "The pointer is not to memory of a CUDA device.");
    return block->stream->device();
  }

  const Generator& getDefaultGenerator(DeviceIndex device) const override {
    return sim::default_generator(device);
  }

  Generator getNewGenerator(DeviceIndex device) const override {
    return make_generator<sim::GpuGenerator>(device);
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
