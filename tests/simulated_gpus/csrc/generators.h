// Each device has a random generator of its own, which is a CPU generator inside.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "devices.h"

namespace sim {

struct GpuGenerator final : c10::GeneratorImpl {
  at::Generator inner = at::detail::createCPUGenerator();

  explicit GpuGenerator(c10::DeviceIndex device)
      : GeneratorImpl(cuda_device(device), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { inner.set_current_seed(seed); }
  uint64_t current_seed() const override { return inner.current_seed(); }
  uint64_t seed() override { return inner.seed(); }
  void set_offset(uint64_t offset) override { inner.set_offset(offset); }
  uint64_t get_offset() const override { return inner.get_offset(); }

  void set_state(const c10::TensorImpl& state) override {
    inner.unsafeGetGeneratorImpl()->set_state(state);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return inner.unsafeGetGeneratorImpl()->get_state();
  }

  GpuGenerator* clone_impl() const override {
    auto* copy = new GpuGenerator(device().index());
    copy->inner = inner.clone();
    return copy;
  }
};

inline const at::Generator& default_generator(c10::DeviceIndex device) {
  static const auto* generators = [] {
    auto* all = new std::vector<at::Generator>;
    for (size_t i = 0; i < visible_devices().size(); i++) {
      all->push_back(at::make_generator<GpuGenerator>(i));
    }
    return all;
  }();
  return (*generators)[cuda_device(device).index()];
}

inline at::Generator inner_generator(const at::Generator& generator) {
  TORCH_CHECK(
      generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
      generator.device().type(), "'");
  return generator.get<GpuGenerator>()->inner;
}

// For random ops that take no generator, such as dropout: the CPU's has the device's state.
class BorrowCpuGenerator {
 public:
  explicit BorrowCpuGenerator(c10::Device device)
      : gpu_(inner_generator(default_generator(device.index()))) {
    cpu_.set_state(gpu_.get_state());
  }

  ~BorrowCpuGenerator() {
    gpu_.set_state(cpu_.get_state());
    cpu_.set_state(kept_);
  }

 private:
  at::Generator gpu_, cpu_ = at::detail::getDefaultCPUGenerator();
  at::Tensor kept_ = cpu_.get_state();
};

}  // namespace sim
