// Copies to, from and between devices, and the host's use of pinned memory while one is in flight.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include "launch.h"

namespace sim {

// Whether an op's own kernel touches the host's bytes, unlike a view or an op made of others.
inline bool touches_host_data(const c10::OperatorHandle& op) {
  static const std::set<std::string> metadata{"aten::set_", "aten::resize_", "aten::is_set_to"};
  for (const auto& result : op.schema().returns()) {
    if (result.alias_info() && !result.alias_info()->isWrite()) return false;
  }
  const std::string& name = op.schema().name();
  return name == "aten::copy_" ||
         (op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && !metadata.contains(name));
}

// Sees every op of the process. The profiler's callbacks can't throw, so it reports.
inline std::unique_ptr<at::ObserverContext> check_host_access(const at::RecordFunction& call) {
  if (kernel_depth || at::in_parallel_region()) return nullptr;
  std::vector<std::pair<size_t, const Tensor*>> pinned;
  for (size_t i = 0; i < call.inputs().size(); i++) {
    if (!call.inputs()[i].isTensor()) continue;
    const Tensor& tensor = call.inputs()[i].toTensor();
    if (tensor.is_cuda()) return nullptr;
    bool plain =
        tensor.is_cpu() && tensor.has_storage() && !tensor.key_set().has_any(c10::python_ks);
    if (plain && tensor.numel() && is_pinned(tensor.storage().data())) {
      pinned.emplace_back(i, &tensor);
    }
  }
  if (pinned.empty() || !call.operator_name()) return nullptr;
  auto op = c10::Dispatcher::singleton().findSchema(*call.operator_name());
  if (!op || !touches_host_data(*op)) return nullptr;
  for (auto [position, tensor] : pinned) {
    const auto* alias = op->schema().arguments()[position].alias_info();
    const bool writes = alias && alias->isWrite();
    const Region region(*tensor);
    Lock lock;
    for (const Access& copy : block_at(tensor->storage().data())->history.accesses) {
      if (timeline.host_knows(copy.tick) || !copy.conflicts_with(region, writes)) continue;
      timeline.report(
          c10::str(
              "The host ", writes ? "wrote" : "read", " pinned memory in ", call.name(), " while ",
              copy.describe(), ". Synchronize with that stream, or an event on it, first."));
    }
  }
  return nullptr;
}

inline void watch_host_accesses() {
  [[maybe_unused]] static auto handle = at::addGlobalCallback(
      at::RecordFunctionCallback(check_host_access)
          .needsInputs(true)
          .scopes({at::RecordScope::FUNCTION}));
}

// NumPy and sockets pass by `check_host_access`. So the data arrives only when the host has
// synchronized, and is NaN until then.
inline void copy_to_pinned(const Tensor& to, const Tensor& from, Tick tick, const Block* block) {
  timeline.complete_early(block);
  Tensor staged = at::empty_like(to).copy_(from);
  fill_with_nan(to);
  timeline.on_completion(tick, block, [to, staged] {
    InsideKernel inside;
    to.copy_(staged);
  });
}

// For the same reason, the source is compared with what it was when the host has synchronized.
inline void copy_from_pinned(const Tensor& to, const Tensor& from, Tick tick, const Block* block) {
  timeline.complete_early(block);
  to.copy_(from);
  Tensor before = from.clone(at::MemoryFormat::Contiguous);
  timeline.on_completion(tick, block, [from, before] {
    InsideKernel inside;
    if (std::memcmp(from.contiguous().const_data_ptr(), before.const_data_ptr(), before.nbytes())) {
      timeline.report("The host wrote pinned memory while a non-blocking copy may still read it.");
    }
  });
}

inline void copy_between_devices(const Tensor& self, const Tensor& source) {
  Tensor to = host_view(self), from = host_view(source);
  c10::Stream stream = current_stream(source.device()), receiving = current_stream(self.device());
  // As in PyTorch, the current streams of both devices wait for each other.
  timeline.wait(stream, timeline.record(receiving));
  launch("aten::copy_", stream, {{from, false}, {to, true}}, IfBusy::kQueue, [=](Tick) {
    to.copy_(from);
  });
  timeline.wait(receiving, timeline.record(stream));
}

inline void copy_with_host(const Tensor& self, const Tensor& source, bool non_blocking) {
  const bool upload = self.is_cuda();
  const std::string op = upload ? "a copy to the device" : "a copy to the host";
  c10::Stream stream = current_stream((upload ? self : source).device());
  Tensor to = host_view(self), from = host_view(source);
  const std::vector<Operand> operands{{from, false}, {to, true}};
  const Block* pinned = block_at((upload ? from : to).const_data_ptr()).get();
  if (non_blocking && pinned) {
    watch_host_accesses();
    launch(op, stream, operands, IfBusy::kQueue, [=](Tick tick) {
      (upload ? copy_from_pinned : copy_to_pinned)(to, from, tick, pinned);
    });
    return;
  }
  timeline.count_sync(op);
  // CUDA may or may not wait in a non-blocking copy from pageable memory. So it counts as a sync,
  // but nothing may rely on it.
  const bool waits = !(upload && non_blocking);
  if (waits) timeline.synchronize(timeline.record(stream));
  launch(op, stream, operands, IfBusy::kStall, [&](Tick) { to.copy_(from); });
  if (waits) timeline.synchronize(timeline.record(stream));
}

inline Tensor& copy_kernel(Tensor& self, const Tensor& source, bool non_blocking) {
  if (self.is_meta() || self.is_same(source)) return self;
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  at::inferExpandGeometry_dimvector(source.sizes(), source.strides(), self.sizes());  // may throw
  if (!self.numel()) return self;
  if (source._is_zerotensor()) return self.zero_();
  count_launch("aten::copy_");
  if (self.is_cuda() && source.is_cuda()) copy_between_devices(self, source);
  else copy_with_host(self, source, non_blocking);
  return self;
}

}  // namespace sim
