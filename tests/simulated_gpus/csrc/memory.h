// Device and pinned memory: host memory, with CUDA's statistics, limit and rules for reuse.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <set>

#include "races.h"

namespace sim {

constexpr int kNaNByte = 0xff;  // repeated, it is NaN in every floating type

// One allocation. Queued work shares it, so its bytes may outlast the tensor.
struct Block {
  char* data;
  size_t size;
  std::optional<c10::Stream> stream;  // that it was allocated on; none for pinned memory
  std::shared_ptr<void> owned;
  std::set<StreamKey> recorded_streams;
  AccessHistory history;
};

inline auto& blocks = *new std::map<const char*, std::shared_ptr<Block>>;

inline std::shared_ptr<Block> block_at(const void* address) {
  Lock lock;
  auto* byte = static_cast<const char*>(address);
  auto after = blocks.upper_bound(byte);
  if (after == blocks.begin()) return nullptr;
  const auto& block = std::prev(after)->second;
  return byte < block->data + block->size ? block : nullptr;
}

inline bool is_pinned(const void* address) {
  auto block = block_at(address);
  return block && !block->stream;
}

inline Block& add_block(void* data, size_t size) {
  Lock lock;
  auto* bytes = static_cast<char*>(data);
  return *(blocks[bytes] = std::make_shared<Block>(Block{bytes, size}));
}

inline void remove_block(void* data) {
  Lock lock;
  blocks.erase(static_cast<char*>(data));
}

// New memory is NaN, so that a read of what nobody wrote shows.
inline Block& allocate_block(size_t size) {
  std::shared_ptr<void> data(c10::alloc_cpu(size), c10::free_cpu);
  std::memset(data.get(), kNaNByte, size);
  Block& block = add_block(data.get(), size);
  block.owned = data;
  return block;
}

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = size ? allocate_block(size).data : nullptr;
    return {data, data, remove_block, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

class GpuAllocator final : public c10::DeviceAllocator {
 public:
  const size_t total = std::stoull(environment("SIMULATED_GPU_MIB", "16384")) << 20;
  std::vector<double> fractions = std::vector<double>(kMaxDevices, 1.0);

  c10::DataPtr allocate(size_t requested) override {
    c10::Device device = cuda_device();
    if (!requested) return {nullptr, device};
    Lock lock;
    const size_t size = (requested + 511) / 512 * 512;  // as the caching allocator rounds
    const size_t allowed = total * fractions[device.index()];
    if (used(device.index()) + size > allowed) {
      stats_[device.index()].num_ooms++;
      TORCH_CHECK_WITH(
          OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", size,
          " bytes. Simulated GPU ", int(device.index()), " allows ", allowed, ", of which ",
          used(device.index()), " are allocated.");
    }
    Block& block = allocate_block(size);
    block.stream = current_stream(device);
    inherit_accesses(block);
    count(block, +1);
    return {block.data, block.data, free, device};
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    Lock lock;
    if (auto block = block_at(data.get())) block->recorded_streams.insert(key_of(stream));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    Lock lock;
    auto stats = stats_[cuda_device(device).index()];
    stats.reserved_bytes = stats.active_bytes = stats.requested_bytes = stats.allocated_bytes;
    stats.active = stats.segment = stats.allocation;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    Lock lock;
    stats_[device].allocated_bytes[0].reset_accumulated();
    stats_[device].allocation[0].reset_accumulated();
    stats_[device].num_ooms = 0;
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    Lock lock;
    stats_[device].allocated_bytes[0].reset_peak();
    stats_[device].allocation[0].reset_peak();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    Lock lock;
    return {total - used(cuda_device(device).index()), total};
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

 private:
  struct UnsafeFree {
    StreamKey owner;
    size_t size;
    Access access;
  };

  size_t used(c10::DeviceIndex device) { return stats_[device].allocated_bytes[0].current; }

  void count(const Block& block, int sign) {
    auto& stats = stats_[block.stream->device_index()];
    auto change =
        sign > 0 ? &c10::CachingAllocator::Stat::increase : &c10::CachingAllocator::Stat::decrease;
    (stats.allocated_bytes[0].*change)(block.size);
    (stats.allocation[0].*change)(1);
  }

  // The caching allocator hands freed memory to the next tensor on the same stream at once, unless
  // `record_stream` was called. Any new block that would fit in it is taken to be that memory.
  void inherit_accesses(Block& block) {
    std::erase_if(unsafe_frees_, [&](const UnsafeFree& freed) {
      if (timeline.precedes(freed.access.tick, freed.owner)) return true;
      if (freed.owner != key_of(*block.stream) || freed.size < block.size) return false;
      block.history.accesses.push_back(
          {freed.access.op, freed.access.tick, Region(block.data, block.size), true, true});
      return true;
    });
  }

  static void free(void* data);

  c10::CachingDeviceAllocator::DeviceStats stats_[kMaxDevices];
  std::vector<UnsafeFree> unsafe_frees_;
};

inline GpuAllocator& gpu_allocator = *new GpuAllocator;
inline PinnedAllocator& pinned_allocator = *new PinnedAllocator;

inline void GpuAllocator::free(void* data) {
  Lock lock;
  auto block = block_at(data);
  StreamKey owner = key_of(*block->stream);
  for (const Access& access : block->history.accesses) {
    if (!block->recorded_streams.contains(access.tick.stream) &&
        !timeline.precedes(access.tick, owner)) {
      gpu_allocator.unsafe_frees_.push_back({owner, block->size, access});
    }
  }
  gpu_allocator.count(*block, -1);
  remove_block(data);
}

inline Tensor tensor_on(c10::Storage storage, c10::DispatchKey key, const Tensor& like) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// The same bytes as a new CPU tensor, which keeps device or pinned memory valid but not allocated.
inline Tensor host_view(const Tensor& tensor) {
  using Share = std::shared_ptr<Block>;
  void* data = const_cast<void*>(tensor.storage().data());
  TORCH_CHECK(
      data || !tensor.numel(), "Simulated GPU: illegal memory access. The storage was freed.");
  c10::DataPtr pointer(
      data, new Share(block_at(data)), [](void* share) { delete static_cast<Share*>(share); },
      c10::kCPU);
  c10::Storage storage(
      {}, tensor.storage().nbytes(), std::move(pointer), c10::GetCPUAllocator(), true);
  return tensor_on(std::move(storage), c10::DispatchKey::CPU, tensor);
}

inline void fill_with_nan(const Tensor& view) {
  Tensor element = at::full({int64_t(view.itemsize())}, kNaNByte, at::kByte);
  view.copy_(element.view(view.scalar_type()).squeeze());
}

}  // namespace sim
