// Registers the device's kernels with the dispatcher.
#pragma once

#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include "copies.h"
#include "fused.h"

namespace sim {

inline const c10::DispatchKeySet kCudaKeys(c10::DispatchKey::CUDA);

inline Tensor empty_kernel(
    c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<at::Device> device, std::optional<bool> pin,
    std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(
      size, &gpu_allocator, kCudaKeys, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided_kernel(
    c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
    std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(
      size, stride, &gpu_allocator, kCudaKeys, c10::dtype_or_default(dtype));
}

inline void resize_storage(const c10::Storage& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DeviceGuard guard(storage.device());
  c10::Storage resized({}, size, &gpu_allocator, true);
  if (const int64_t kept = std::min(size, storage.nbytes())) {
    auto bytes = [&](const c10::Storage& of) {
      return tensor_on(of, c10::DispatchKey::CUDA, at::empty({kept}, at::kByte));
    };
    copy_between_devices(bytes(resized), bytes(storage));
  }
  storage.set_data_ptr_noswap(std::move(resized.mutable_data_ptr()));
  storage.set_nbytes(size);
}

inline const Tensor& resize_kernel(
    const Tensor& self, c10::IntArrayRef size, std::optional<at::MemoryFormat> format) {
  const size_t needed =
      at::detail::computeStorageNbytesContiguous(size, self.itemsize(), self.storage_offset());
  if (self.sizes() != size && c10::multiply_integers(size) && needed > self.storage().nbytes()) {
    resize_storage(self.storage(), needed);
  }
  return at::native::resize_(self, size, format);
}

inline Tensor& set_empty_kernel(Tensor& self) { return self.set_(at::empty({0}, self.options())); }

inline void record_stream_kernel(Tensor& self, c10::Stream stream) {
  gpu_allocator.recordStream(self.storage().data_ptr(), stream);
}

// A failure leaves every later call to the device raising, as in CUDA.
inline void assert_kernel(const Tensor& condition) {
  Tensor view = host_view(condition);
  count_launch("aten::_assert_async");
  launch(
      "aten::_assert_async", current_stream(condition.device()), {{view, false}}, IfBusy::kQueue,
      [=](Tick) { timeline.device_asserted = !view.is_nonzero(); });
}

inline void assert_with_message_kernel(const Tensor& condition, std::string_view) {
  assert_kernel(condition);
}

// The CPU's kernel serves any device if it changes only sizes, strides or the storage.
inline void run_on_metadata(const c10::OperatorHandle& op, Stack* stack) {
  const auto& self = torch::jit::peek(*stack, 0, op.schema().arguments().size());
  c10::DeviceGuard guard(self.toTensor().device());
  op.redispatchBoxed(kCpuKeys, stack);
}

template <c10::BoxedKernel::BoxedKernelFunction* kernel>
void implement(torch::Library& library, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<kernel>());
  }
}

inline std::vector<std::string> foreach_ops() {
  std::vector<std::string> names;
  for (const auto& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (op.name.starts_with("aten::_foreach_") && !op.overload_name.ends_with("out")) {
      names.push_back(c10::toString(op));
    }
  }
  return names;
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_device>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  c10::SetAllocator(c10::kCUDA, &gpu_allocator);
  library.impl("empty.memory_format", empty_kernel);
  library.impl("empty_strided", empty_strided_kernel);
  library.impl("resize_", resize_kernel);
  library.impl("set_", set_empty_kernel);
  library.impl("copy_", copy_kernel);
  library.impl("record_stream", record_stream_kernel);
  library.impl("_assert_async", assert_kernel);
  library.impl("_assert_async.msg", assert_with_message_kernel);
  implement<run_on_metadata>(
      library, {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
                "is_set_to", "set_.source_Storage", "set_.source_Storage_storage_offset",
                "set_.source_Tensor"});
  // These have a generic kernel too, which would come before the fallback.
  implement<run_on_device>(
      library, {"native_layer_norm", "native_group_norm", "convolution", "convolution_backward"});
  implement<run_foreach>(library, foreach_ops());
  implement<run_chunk_cat>(library, {"_chunk_cat", "_chunk_cat.out"});
  implement<run_split_copy>(library, {"split_with_sizes_copy.out"});
  implement<run_cat>(library, {"cat.out"});
}

}  // namespace sim
