// A CPU build's gloo refuses CUDA tensors, so c10d's ops hand it host views of them.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "operators.h"

namespace sim {

class GlooOrOriginal final : public c10::OperatorKernel {
 public:
  explicit GlooOrOriginal(c10::SafeKernelFunction original) : original_(std::move(original)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const size_t first = stack->size() - op.schema().arguments().size();
    const size_t position = first + op.schema().argumentIndexWithName("process_group").value();
    auto group = (*stack)[position].toCustomClass<c10d::ProcessGroup>();
    if (group->getBackend(c10::kCUDA)->getBackendName() != "gloo") {
      return original_.callBoxed(op, keys, stack);
    }
    const c10::IValue outputs = (*stack)[first];
    for (size_t i = first; i < stack->size(); i++) {
      map_tensors((*stack)[i], [&](const Tensor& tensor) {
        if (!tensor.is_cuda()) return tensor;
        Tensor view = host_view(tensor);
        c10::Stream stream = current_stream(tensor.device());
        launch(op.schema().name(), stream, {{view, false}}, IfBusy::kStall, [](Tick) {});
        return view;
      });
    }
    op.redispatchBoxed(kCpuKeys, stack);
    if (op.schema().returns().size() == 2) (*stack)[first] = outputs;
  }

 private:
  c10::SafeKernelFunction original_;
};

TORCH_LIBRARY_IMPL(c10d, CUDA, library) {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } ignore;
  c10::WarningUtils::WarningHandlerGuard overriding_on_purpose(&ignore);
  for (const char* name :
       {"c10d::allreduce_", "c10d::allreduce_coalesced_", "c10d::broadcast_", "c10d::reduce_",
        "c10d::allgather_", "c10d::_allgather_base_", "c10d::allgather_into_tensor_coalesced_",
        "c10d::reduce_scatter_", "c10d::_reduce_scatter_base_",
        "c10d::reduce_scatter_tensor_coalesced_", "c10d::gather_", "c10d::scatter_",
        "c10d::alltoall_base_"}) {
    auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
    auto kernel = std::make_unique<GlooOrOriginal>(
        op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA));
    library.impl(name, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  }
}

}  // namespace sim
