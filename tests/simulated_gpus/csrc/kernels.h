// Runs an ATen op on a device: the CPU's kernel, on host views of its tensors.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "generators.h"
#include "launch.h"

namespace sim {

using Stack = torch::jit::Stack;

inline const c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU);

// Replace every tensor in `value`, which may be a list.
inline void map_tensors(c10::IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = change(value.toTensor());
  } else if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) {
      c10::IValue item = list.get(i);
      map_tensors(item, change);
      list.set(i, std::move(item));
    }
    value = std::move(list);
  }
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

class KernelCall {
 public:
  // Takes the op's arguments off `stack`.
  KernelCall(const c10::OperatorHandle& op, Stack& stack)
      : op_(op), name_(op.schema().name()), given_(torch::jit::pop(stack, arguments().size())) {
    // The host reads their results, or needs them to size the output.
    static const std::set<std::string> syncing{
        "aten::_local_scalar_dense",
        "aten::equal",
        "aten::nonzero",
        "aten::masked_select",
        "aten::_unique",
        "aten::_unique2",
        "aten::unique_dim",
        "aten::unique_consecutive",
        "aten::bincount"};
    syncs_ = syncing.contains(name_) || (name_ == "aten::repeat_interleave" && given_[1].isNone());
    syncs_ |= name_ == "aten::_index_put_impl_" && index_put_syncs();
    on_host_ = given_;
    for (size_t i = 0; i < on_host_.size(); i++) move_to_host(arguments()[i], on_host_[i]);
    TORCH_CHECK(
        !has_cpu_operand_, "Expected all tensors to be on the same device, but found at least two ",
        "devices, ", device_.value(), " and cpu! (in ", name_, ")");
    choose_generator();
  }

  // Leaves its results on `stack`.
  void run(Stack& stack) {
    c10::Stream stream = current_stream(device_.value());
    if (syncs_) timeline.count_sync(name_);
    if (has_elements_ || operands_.empty()) count_launch(name_);
    if (only_fills_arguments() && !timeline.finished(timeline.record(stream))) {
      launch(name_, stream, operands_, IfBusy::kQueue, queued_kernel());
      for (const auto& result : op_.schema().returns()) stack.push_back(aliased_argument(result));
      return;
    }
    Tick tick = launch(name_, stream, operands_, IfBusy::kStall, [&](Tick) {
      std::optional<BorrowCpuGenerator> borrowed;
      if (is_random() && !takes_generator_) borrowed.emplace(*device_);
      op_.redispatchBoxed(kCpuKeys, &on_host_);
    });
    c10::DeviceGuard guard(*device_);
    adopt_resizes(tick);
    for (c10::IValue& result : on_host_) {
      map_tensors(result, [&](const Tensor& tensor) { return to_device(tensor, tick); });
      stack.push_back(std::move(result));
    }
    if (syncs_) timeline.synchronize(timeline.record(stream));
  }

 private:
  const std::vector<c10::Argument>& arguments() const { return op_.schema().arguments(); }
  bool is_random() const { return op_.hasTag(at::Tag::nondeterministic_seeded); }

  // A mask needs `nonzero`, and what is on the CPU must be uploaded; but assigning a number through
  // one mask is `masked_fill_`. For `index`, PyTorch's shape function has made those calls itself.
  bool index_put_syncs() const {
    size_t indices = 0, masks = 0, on_cpu = 0;
    for (const auto& index : given_[1].toOptionalTensorVector()) {
      if (!index || !index->defined()) continue;
      indices++;
      masks += index->scalar_type() == at::kBool;
      on_cpu += index->is_cpu();
    }
    const bool number = given_[2].toTensor().is_cpu(), accumulates = given_[3].toBool();
    if (number && !accumulates && indices == 1 && masks == 1 && !on_cpu) return false;
    return number || masks || on_cpu;
  }

  void move_to_host(const c10::Argument& argument, c10::IValue& value) {
    if (value.isDevice()) {
      if (!device_) device_ = cuda_device(value.toDevice().index());
      value = c10::Device(c10::kCPU);
      return;
    }
    // Batch norm's schema doesn't say that it updates its statistics.
    const bool written =
        is_written(argument) || (name_ == "aten::native_batch_norm" &&
                                 argument.name().starts_with("running_") && given_[5].toBool());
    const bool indexes = argument.name() == "indices" && value.isList();
    map_tensors(value, [&](const Tensor& tensor) {
      if (!tensor.is_cuda()) return cpu_operand(tensor, indexes, written);
      TORCH_CHECK(
          !device_ || *device_ == tensor.device(),
          "Expected all tensors to be on the same device, ", "but found at least two devices, ",
          *device_, " and ", tensor.device(), "! (in ", name_, ")");
      device_ = tensor.device();
      has_elements_ |= tensor.numel() > 0;
      may_resize_ |= written && !tensor.numel();
      originals_.push_back(tensor);
      operands_.push_back({host_view(tensor), written});
      return operands_.back().view;
    });
  }

  // CUDA takes indices and scalars from the CPU, and reads them at the launch.
  Tensor cpu_operand(const Tensor& tensor, bool indexes, bool written) {
    const bool skipped = name_ == "aten::cat" && !tensor.numel();
    has_cpu_operand_ |= written || !(indexes || skipped || tensor.dim() == 0);
    InsideKernel inside;
    Tensor copy = tensor.clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    }
    return copy;
  }

  void choose_generator() {
    for (size_t i = 0; i < on_host_.size(); i++) {
      if (arguments()[i].name() != "generator") continue;
      takes_generator_ = true;
      on_host_[i] = inner_generator(
          given_[i].isNone() ? default_generator(device_->index()) : given_[i].toGenerator());
    }
  }

  // Such a kernel can be queued. That covers most functional ops too: PyTorch allocates the result
  // of a structured op, and calls its out= form.
  bool only_fills_arguments() const {
    return !syncs_ && !may_resize_ && !is_random() &&
           std::ranges::all_of(op_.schema().returns(), is_written);
  }

  std::function<void(Tick)> queued_kernel() const {
    return [op = op_, on_host = on_host_, operands = operands_](Tick) mutable {
      std::vector<std::vector<int64_t>> shapes;
      for (const Operand& operand : operands) shapes.push_back(operand.view.sizes().vec());
      op.redispatchBoxed(kCpuKeys, &on_host);
      for (size_t i = 0; i < operands.size(); i++) {
        TORCH_CHECK(
            operands[i].view.sizes() == shapes[i], op.schema().name(),
            " was given an out= tensor of the wrong shape.");
      }
    };
  }

  c10::IValue aliased_argument(const c10::Argument& result) const {
    auto found = std::ranges::find_if(arguments(), [&](const c10::Argument& argument) {
      return is_written(argument) && *argument.alias_info() == *result.alias_info();
    });
    return given_.at(found - arguments().begin());
  }

  Tensor to_device(const Tensor& result, Tick tick) {
    for (size_t i = 0; i < operands_.size(); i++) {
      if (operands_[i].view.is_same(result)) return originals_[i];
    }
    TORCH_CHECK_NOT_IMPLEMENTED(
        result.layout() == at::kStrided, "Simulated GPU: sparse tensors are not simulated.");
    c10::Storage storage({}, result.storage().nbytes(), &gpu_allocator, true);
    Tensor tensor = tensor_on(storage, c10::DispatchKey::CUDA, result);
    if (storage.nbytes()) {
      note_accesses(name_, tick, {{host_view(tensor), true}});
      std::memcpy(storage.mutable_data(), result.storage().data(), storage.nbytes());
    }
    return tensor;
  }

  void adopt_resizes(Tick tick) {
    for (size_t i = 0; i < operands_.size(); i++) {
      const Tensor &original = originals_[i], &view = operands_[i].view;
      if (!operands_[i].written) continue;
      if (view.storage().data() != original.storage().data()) {
        c10::Storage grown = to_device(view.alias(), tick).storage();
        original.storage().set_data_ptr_noswap(std::move(grown.mutable_data_ptr()));
        original.storage().set_nbytes(grown.nbytes());
      }
      if (view.sizes() != original.sizes() || view.strides() != original.strides()) {
        original.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides());
      }
    }
  }

  c10::OperatorHandle op_;
  std::string name_;
  Stack given_, on_host_;
  std::vector<Tensor> originals_;
  std::vector<Operand> operands_;  // one for each of `originals_`
  std::optional<c10::Device> device_;
  bool syncs_ = false, has_cpu_operand_ = false, has_elements_ = false;
  bool may_resize_ = false, takes_generator_ = false;
};

inline void run_on_device(const c10::OperatorHandle& op, Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      op.schema().name().starts_with("aten::"), op.schema().name(), " has no CUDA kernel.");
  KernelCall(op, *stack).run(*stack);
}

}  // namespace sim
