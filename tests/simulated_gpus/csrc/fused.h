// Ops that are one CUDA kernel for many tensors if these are alike, and otherwise one for each.
#pragma once

#include "kernels.h"

namespace sim {

inline std::vector<std::vector<Tensor>> tensor_lists(const c10::OperatorHandle& op, Stack& stack) {
  std::vector<std::vector<Tensor>> lists;
  for (const c10::IValue& value : torch::jit::last(stack, op.schema().arguments().size())) {
    if (value.isTensorList()) lists.push_back(value.toTensorVector());
  }
  return lists;
}

inline bool dense_and_alike(const std::vector<Tensor>& tensors, const Tensor& model) {
  return std::ranges::all_of(tensors, [&](const Tensor& tensor) {
    return tensor.device() == model.device() && tensor.dtype() == model.dtype() &&
           tensor.is_non_overlapping_and_dense();
  });
}

inline bool same_layout(const Tensor& a, const Tensor& b) {
  if (a.device() != b.device() || a.sizes() != b.sizes()) return false;
  for (int64_t dim = 0; dim < a.dim(); dim++) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) return false;
  }
  return true;
}

// The conditions of `can_use_fast_route`, in ATen/native/ForeachUtils.h. Only a copy may convert.
inline bool foreach_is_fused(const c10::OperatorHandle& op, Stack& stack) {
  const auto lists = tensor_lists(op, stack);
  const bool converts = op.schema().name() == "aten::_foreach_copy_";
  return std::ranges::all_of(lists, [&](const std::vector<Tensor>& list) {
    return !list.empty() && std::ranges::equal(list, lists[0], same_layout) &&
           dense_and_alike(list, converts ? list[0] : lists[0][0]);
  });
}

// The CPU's kernel loops over the tensors, with an op of the device for each.
inline void run_foreach(const c10::OperatorHandle& op, Stack* stack) {
  std::optional<Nested> fused;
  if (foreach_is_fused(op, *stack)) {
    count_launch(op.schema().name());
    fused.emplace(fused_depth);
  }
  op.redispatchBoxed(kCpuKeys, stack);
}

inline void run_chunk_cat(const c10::OperatorHandle& op, Stack* stack) {
  const auto inputs = tensor_lists(op, *stack)[0];
  if (std::ranges::all_of(inputs, [](const Tensor& tensor) { return tensor.is_contiguous(); })) {
    return run_on_device(op, stack);
  }
  op.redispatchBoxed(kCpuKeys, stack);
}

inline void run_split_copy(const c10::OperatorHandle& op, Stack* stack) {
  const Tensor whole = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  if (whole.is_non_overlapping_and_dense() && dense_and_alike(tensor_lists(op, *stack)[0], whole)) {
    return run_on_device(op, stack);
  }
  op.redispatchBoxed(kCpuKeys, stack);
}

inline void run_cat(const c10::OperatorHandle& op, Stack* stack) {
  const auto inputs = tensor_lists(op, *stack)[0];
  const auto dtype = stack->back().toTensor().dtype();
  if (std::ranges::any_of(inputs, [&](const Tensor& tensor) { return tensor.dtype() != dtype; })) {
    count_launch(op.schema().name(), inputs.size() - 1);
  }
  run_on_device(op, stack);
}

}  // namespace sim
