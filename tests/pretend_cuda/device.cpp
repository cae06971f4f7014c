// Registers the device with PyTorch, and its controls as `torch.ops.pretend`.
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include "launch.h"

using namespace pretend;

C10_REGISTER_GUARD_IMPL(CUDA, Streams)

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return device_now; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return default_random(); }
  Generator getNewGenerator(DeviceIndex index) const override { return make_generator<Random>(index); }

  bool isPinnedPtr(const void* address) const override {
    Lock lock(pretend::mutex);
    auto it = block_at(address);
    return it != blocks.end() && it->second.is_pinned;
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// DDP will not run without one.
namespace c10d {
struct NoTimer : Timer {
  explicit NoTimer(Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, kCUDA, NoTimer)
}  // namespace c10d

template <DispatchKey key = DispatchKey::CPU>
auto kernel() {
  return torch::CppFunction::makeFromBoxedFunction<launch<key>>();
}

TORCH_LIBRARY_IMPL(_, CUDA, m) {
  m.fallback(kernel());
}

TORCH_LIBRARY_IMPL(_, SparseCUDA, m) {
  m.fallback(kernel<DispatchKey::SparseCPU>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  SetAllocator(kCUDA, &device_memory);
  // These have one kernel for all devices, which would look for CUDA's inner loop.
  for (auto name : {"copy_", "convolution", "convolution_backward", "native_group_norm", "native_layer_norm"})
    m.impl(name, kernel());
  // These would call their own `out=` form with a result of the wrong shape, which it then resizes with a warning.
  for (auto name : {"mse_loss", "smooth_l1_loss"}) m.impl(name, kernel());
  // These would loop over plain kernels, which end copy-on-write sharing.
  for (auto& op : Dispatcher::singleton().getAllOpNames())
    if (op.name.starts_with("aten::_foreach_") && op.name.ends_with("_") && !op.name.starts_with("aten::_foreach_addc"))
      m.impl(toString(op).c_str(), kernel());
  m.impl("record_stream", [](Tensor& tensor, Stream stream) { record_stream(tensor.storage().data_ptr(), stream.id()); });
}

TORCH_LIBRARY_IMPL(aten, SparseCUDA, m) {
  m.impl("record_stream", [](Tensor& tensor, Stream stream) {
    auto* sparse = at::sparse::get_sparse_impl(tensor);
    for (auto& part : {sparse->indices(), sparse->values()}) record_stream(part.storage().data_ptr(), stream.id());
  });
}

TORCH_LIBRARY(pretend, m) {
  m.def("on_host", on_host);
  m.def("at_address", [](const Tensor& tensor) { return at_address(tensor, tensor.device()); });
  m.def("resize_storage", [](const Tensor& tensor, int64_t size) { resize_storage(tensor.storage(), size); });
  m.def("generator", [] { return default_random(); });
  m.def("set_sync_mode", [](int64_t mode) { return sync_mode.exchange(mode); });
  m.def("counts", [] { return std::vector<int64_t>{syncs, kernels, allocated, peak}; });
  m.def("reset_peak", [] { peak = allocated; });
  m.def("take_early_frees", [] {
    Lock lock(mutex);
    return std::exchange(early_frees, {});
  });
  m.def("addresses", [] {
    Lock lock(mutex);
    std::vector<int64_t> addresses;
    for (auto& [address, block] : blocks) addresses.push_back((int64_t)address);
    return addresses;
  });

  m.def("queue_collective", queue_collective);
  m.def("await_turn", await_turn);
  m.def("finish_collective", finish_collective);
  m.def("await_stream", [] { reach(clock_of(stream_now)); });
  m.def("await_device", [] { reach(clock_of_device()); });

  m.def("is_capturing", [] { return is_capturing(stream_now); });
  m.def("begin_capture", [] {
    auto* graph = new Graph{.random_at_start = random_state()};
    begin_capture(graph);
    return (int64_t)graph;
  });
  m.def("end_capture", [](int64_t graph) {
    ((Graph*)graph)->random_at_end = random_state();
    set_random_state(((Graph*)graph)->random_at_start);
    end_capture();
  });
  m.def("launches", [](int64_t graph) { return (int64_t)((Graph*)graph)->launches.size(); });
  m.def("check_memory", [](int64_t graph) { check_memory_of(*(Graph*)graph); });
  m.def("replay", [](int64_t graph, int64_t from, int64_t to) { replay(*(Graph*)graph, from, to); });
  m.def("destroy_graph", [](int64_t graph) { delete (Graph*)graph; });
}
