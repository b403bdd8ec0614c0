// Putting one kernel on a stream: it is counted, checked for races, and run or queued.
#pragma once

#include "memory.h"

namespace sim {

inline auto& launch_counts = *new std::map<std::string, long>;

// Above 0 while a fused op runs as many kernels, which then count as one launch.
inline thread_local int fused_depth = 0;
inline thread_local int kernel_depth = 0;

struct Nested {
  explicit Nested(int& counter) : depth(++counter) {}
  ~Nested() { depth--; }
  int& depth;
};

// The simulator's own work on host views, hidden from autograd, autocast and dispatch modes.
struct InsideKernel {
  Nested nested{kernel_depth};
  c10::AutoGradMode no_grad{false};
  c10::impl::ExcludeDispatchKeyGuard below{
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
      c10::python_ks};
};

struct Operand {
  Tensor view;  // from `host_view`
  bool written;
};

inline void count_launch(const std::string& op, long launches = 1) {
  Lock lock;
  if (!fused_depth) launch_counts[op] += launches;
}

inline void note_accesses(const std::string& op, Tick tick, const std::vector<Operand>& operands) {
  Lock lock;
  for (const auto& [view, written] : operands) {
    if (auto block = view.numel() ? block_at(view.const_data_ptr()) : nullptr) {
      block->history.add({op, tick, Region(view), written});
    }
  }
}

// A kernel whose results the caller needs can't be queued: the host stalls until the stream is
// idle. That is no sync, so the host learns nothing from it.
enum class IfBusy { kQueue, kStall };

inline Tick launch(
    const std::string& op, c10::Stream stream, const std::vector<Operand>& operands, IfBusy if_busy,
    const std::function<void(Tick)>& kernel) {
  constexpr size_t kLongestQueue = 1024;  // CUDA too makes the host wait at about this length
  Lock lock;
  timeline.block_until(lock, [&] {
    return if_busy == IfBusy::kQueue ? timeline.queue_length(stream) < kLongestQueue
                                     : timeline.idle(stream);
  });
  Tick tick = timeline.advance(stream);
  note_accesses(op, tick, operands);
  auto step = [kernel, tick] {
    InsideKernel inside;
    kernel(tick);
    return true;
  };
  if (timeline.idle(stream)) step();
  else timeline.enqueue(tick, step);
  return tick;
}

// Keep the current stream busy, as `torch.cuda._sleep` does. A cycle is a nanosecond.
inline void sleep_on_stream(int64_t cycles) {
  Lock lock;
  std::optional<Time::time_point> end;
  timeline.enqueue(timeline.advance(current_stream(cuda_device())), [=]() mutable {
    if (!end) end = Time::now() + std::chrono::nanoseconds(cycles);
    return Time::now() >= *end;
  });
}

}  // namespace sim
