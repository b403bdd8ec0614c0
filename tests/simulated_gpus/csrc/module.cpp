// The simulator's one translation unit, and its Python module.

#include <pybind11/chrono.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "gloo.h"
#include "nccl_collectives.h"
#include "operators.h"
#include "rnn_cells.h"
#include "runtime.h"

namespace sim {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_devices(py::module_& module) {
  module.def("visible_devices", visible_devices);
  module.def("current_device", [] { return int(current_device); });
  module.def("set_device", [](int index) { current_device = cuda_device(index).index(); });
  module.def(
      "current_stream_id", [](int index) { return current_stream(cuda_device(index)).id(); });
  module.def("set_stream", [](int index, int64_t id) {
    current_stream_ids[cuda_device(index).index()] = id;
  });
  module.def("default_generator", [](int index) { return default_generator(index); });
  module.def("sleep", sleep_on_stream);
  module.def("sync_debug_mode", [] { return int(timeline.sync_debug_mode.load()); });
  module.def(
      "set_sync_debug_mode", [](int mode) { timeline.sync_debug_mode = SyncDebugMode(mode); });
  module.def(
      "synchronize", torch::wrap_pybind_function_no_gil([] { GpuGuard().synchronizeDevice(-1); }));
}

void bind_memory(py::module_& module) {
  module.def("memory_info", [](int index) { return gpu_allocator.getMemoryInfo(index); });
  module.def("memory_fraction", [](int index) { return gpu_allocator.fractions.at(index); });
  module.def("set_memory_fraction", [](double fraction, int index) {
    gpu_allocator.fractions.at(index) = fraction;
  });
  module.def(
      "resize_storage",
      torch::wrap_pybind_function_no_gil([](const Tensor& on_storage, size_t size) {
        resize_storage(on_storage.storage(), size);
      }));
  module.def(
      "pin", [](uintptr_t data, size_t size) { add_block(reinterpret_cast<void*>(data), size); });
  module.def("unpin", [](uintptr_t data) { remove_block(reinterpret_cast<void*>(data)); });
}

void bind_activity(py::module_& module) {
  module.def("launch_counts", [] {
    Lock lock;
    return launch_counts;
  });
  module.def("collectives", [] {
    Lock lock;
    std::vector<std::tuple<std::string, int, size_t>> all;
    for (auto& one : launched_operations) all.emplace_back(one.name, one.communicator, one.bytes);
    return all;
  });
  module.def("communicators", [] {
    Lock lock;
    std::vector<std::tuple<int, std::string, int, bool, bool, bool>> all;
    for (auto& one : communicators) {
      all.emplace_back(
          one->number, one->group, one->size, one->for_pair, one->blocking, !one->aborted);
    }
    return all;
  });
}

// Its base classes exist only once torch.distributed has been initialised.
void bind_nccl(py::module_ c10d) {
  using Nccl = ProcessGroupNccl;
  using OptionsPtr = c10::intrusive_ptr<NcclOptions>;
  py::class_<Nccl, c10d::Backend, c10::intrusive_ptr<Nccl>> backend(c10d, "ProcessGroupNCCL");
  py::class_<NcclConfig>(backend, "NCCLConfig")
      .def(py::init<>())
      .def_readwrite("blocking", &NcclConfig::blocking);
  py::class_<NcclOptions, c10d::Backend::Options, OptionsPtr>(
      backend, "Options", py::dynamic_attr())
      .def(py::init<bool>(), py::arg("is_high_priority_stream") = false)
      .def("__deepcopy__", [](const NcclOptions& self, py::dict) { return OptionsPtr::make(self); })
      .def_readwrite("is_high_priority_stream", &NcclOptions::is_high_priority_stream)
      .def_readwrite("config", &NcclOptions::config);
  backend
      .def(
          py::init(
              [](c10::intrusive_ptr<c10d::Store> store, int rank, int size, OptionsPtr options) {
                return c10::make_intrusive<Nccl>(std::move(store), rank, size, std::move(options));
              }))
      .def_property_readonly("options", [](Nccl& self) { return self.options; })
      .def_property("bound_device_id", &Nccl::getBoundDeviceId, &Nccl::setBoundDeviceId)
      .def("_set_default_timeout", &Nccl::setTimeout)
      .def("_is_initialized", &Nccl::is_initialized)
      .def("perform_nocolor_split", [](Nccl&, c10::Device) {})
      .def("get_error", &Nccl::getError)
      .def("abort", &Nccl::abort, WithoutGil())
      .def("_group_start", [](Nccl&) { Nccl::group_start(); })
      .def("_group_end", [](Nccl&) { Nccl::group_end(); }, WithoutGil());
}

}  // namespace sim

PYBIND11_MODULE(_simulated_cuda, module) {
  sim::bind_devices(module);
  sim::bind_memory(module);
  sim::bind_activity(module);
  module.def("bind_nccl", sim::bind_nccl);
}
