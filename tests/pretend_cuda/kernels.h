// Every operator on the device: the CPU's kernel, on the same memory, under CUDA's rules.
#pragma once

#include <ATen/SparseTensorImpl.h>
#include <ATen/native/SparseTensorUtils.h>
#include <c10/util/ScopeExit.h>

#include "random.h"

namespace pretend {
using torch::jit::Stack;

std::atomic<int64_t> kernels = 0;

bool starts_with_any(const std::string& name, std::initializer_list<const char*> starts) {
  return std::ranges::any_of(starts, [&](auto start) { return name.starts_with(start); });
}

IValue mapped(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, mapped(list.get(i), change));
  return list;
}

void fill_sparse(const Tensor& target, const Tensor& source, const std::function<Tensor(const Tensor&)>& move) {
  auto *to = at::sparse::get_sparse_impl(target), *from = at::sparse::get_sparse_impl(source);
  to->raw_resize_(from->sparse_dim(), from->dense_dim(), from->sizes());
  to->set_indices_and_values_unsafe(move(from->indices()), move(from->values()));
  to->set_coalesced(from->coalesced());
}

Tensor moved_sparse(const Tensor& source, DispatchKey key, const std::function<Tensor(const Tensor&)>& move) {
  auto target = at::detail::make_tensor<at::SparseTensorImpl>(DispatchKeySet(key), source.dtype());
  fill_sparse(target, source, move);
  return target;
}

// A write ends copy-on-write sharing, as a real kernel's `data_ptr()` does. CUDA's kernels for lists are the exception:
// they take `const_data_ptr()` of what they write (MultiTensorApply.cuh), and the fused ones leave the version too.
Tensor on_host(const Tensor& tensor, bool writes, std::string op) {
  if (tensor.is_sparse())
    return moved_sparse(tensor, DispatchKey::SparseCPU, [&](auto& part) { return on_host(part, writes, op); });
  if (writes && op.starts_with("_foreach_") && !tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  if (writes && !starts_with_any(op, {"_foreach_", "_fused_"})) tensor.storage().mutable_data();
  note_use(tensor, writes, op);
  capture_use(tensor, writes, op);
  return tensor.is_cpu() ? tensor : at_address(tensor, kCPU);
}

Tensor on_device(const Tensor& tensor, const std::string& op) {
  if (tensor.is_sparse())
    return moved_sparse(tensor, DispatchKey::SparseCUDA, [&](auto& part) { return on_device(part, op); });
  size_t size = tensor.storage().nbytes();
  Tensor made = tensor_over(Storage({}, size, &device_memory, true), tensor);
  if (op.starts_with("empty") || !size) return made;
  if (tensor._is_zerotensor()) memset(made.storage().mutable_data(), 0, size);
  else memcpy(made.storage().mutable_data(), tensor.storage().data(), size);
  note_use(made, true, op);
  capture_use(made, true, op);
  return made;
}

// Whether an operator changes or reads only a tensor's description, so that the CPU's kernel suits any device.
bool touches_no_data(const FunctionSchema& schema, const std::string& name) {
  auto& returns = schema.returns();
  bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  return is_view || name == "resize_" ||
         starts_with_any(name, {"set_", "is_set_to", "_sparse_coo_tensor_with_dims", "_nnz", "sparse_dim", "dense_dim",
                                "is_coalesced", "_coalesced_"});
}

void check_fused_layouts(const std::string& name, const IValue* arguments) {
  if (!starts_with_any(name, {"_fused_adam", "_fused_sgd"})) return;
  for (size_t list : {1, 2})
    for (size_t k = 0; k < arguments[list].toList().size(); k++) {
      Tensor weight = arguments[0].toTensorList()[k], other = arguments[list].toTensorList()[k];
      for (int d = 0; d < weight.dim(); d++)
        TORCH_CHECK(weight.size(d) == 1 || weight.stride(d) == other.stride(d), name, " needs the same layout on CUDA");
    }
}

// One operator's way to the host and back.
class Kernel {
 public:
  Kernel(const OperatorHandle& op, std::string name, DispatchKey key, Stack* stack)
      : op_(op), name_(std::move(name)), key_(key), stack_(stack) {
    waits_ = starts_with_any(name_, {"_local_scalar_dense", "nonzero", "masked_select", "_unique", "unique_", "equal",
                                     "bincount"});
    if (op.hasTag(at::Tag::nondeterministic_seeded)) random_ = default_random();
  }

  void run() {
    bool is_launch = !name_.starts_with("empty");
    if (is_launch) reach(clock_of(stream_now));
    move_arguments();
    if (waits_) refuse_in_capture(stream_now, name_);
    if (waits_) host_waits_for(stream_now, name_);
    kernels += is_launch;
    auto restore = make_scope_exit([before = device_now] { device_now = before; });
    if (device_ && device_->has_index()) device_now = device_->index();
    impl::ExcludeDispatchKeyGuard plain(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset |
                                        DispatchKeySet({DispatchKey::Python, DispatchKey::PythonTLSSnapshot}));
    compute();
    for (auto& [tensor, seen] : written_) follow_resize(tensor, seen);
    move_results();
  }

 private:
  void move_arguments() {
    auto& formals = op_.schema().arguments();
    auto* arguments = stack_->data() + stack_->size() - formals.size();
    for (size_t i = 0; i < formals.size(); i++) {
      auto* alias = formals[i].alias_info();
      // Its schema does not say that it writes the running statistics.
      bool is_statistic = name_ == "native_batch_norm" && (i == 3 || i == 4) && arguments[5].toBool();
      bool writes = is_statistic || (alias && alias->isWrite());
      if (arguments[i].isDevice()) device_ = std::exchange(arguments[i], Device(kCPU)).toDevice();
      if (arguments[i].isGenerator()) {
        random_ = std::exchange(arguments[i], IValue()).toGenerator();
        TORCH_CHECK(random_->device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      }
      arguments[i] = mapped(arguments[i], [&](const Tensor& tensor) {
        check_device(tensor, i, writes, arguments);
        Tensor seen = on_host(read_.emplace_back(tensor), writes, name_);
        if (writes) written_.emplace_back(tensor, seen);
        return seen;
      });
    }
    check_fused_layouts(name_, arguments);
  }

  void check_device(const Tensor& tensor, size_t position, bool writes, const IValue* arguments) {
    bool is_copy = name_ == "copy_" || name_ == "_foreach_copy_" || name_ == "copy_sparse_to_sparse_";
    bool takes_host_indices = name_ == "index" || starts_with_any(name_, {"_index_put", "_ctc_loss", "_pack_padded"});
    if (tensor.is_cuda()) {
      TORCH_CHECK(is_copy || !device_ || *device_ == tensor.device(), name_, " got tensors on ", *device_, " and ",
                  tensor.device());
      device_ = tensor.device();
      bool is_mask = takes_host_indices && position == 1 && tensor.scalar_type() == kBool;
      bool is_masked_fill = is_mask && name_.starts_with("_index_put") && arguments[2].toTensor().is_cpu();
      waits_ |= is_mask && !is_masked_fill;
    } else if (is_copy) {
      waits_ |= !arguments[2].toBool();
    } else if (takes_host_indices && position > 0) {
      waits_ |= tensor.dim() > 0;
    } else {
      TORCH_CHECK(tensor.dim() == 0 && !writes, "Expected all tensors to be on the same device, but found at least ",
                  "two devices, cuda and ", tensor.device(), "! (in ", name_, ")");
    }
  }

  // The CPU's kernels draw from the CPU's generator, which has the device's state meanwhile.
  void compute() {
    auto swap = [&] {
      if (!random_) return;
      auto cpu = at::detail::getDefaultCPUGenerator();
      auto state = cpu.get_state();
      cpu.set_state(random_->get_state());
      random_->set_state(state);
    };
    swap();
    auto restore = make_scope_exit(swap);
    op_.redispatchBoxed(DispatchKeySet(key_), stack_);
  }

  // An `out=` may have grown.
  void follow_resize(const Tensor& tensor, const Tensor& seen) {
    if (tensor.is_same(seen)) return;
    if (tensor.is_sparse()) return fill_sparse(tensor, seen, [&](auto& part) { return on_device(part, name_); });
    if (seen.storage().data() != tensor.storage().data()) {
      resize_storage(tensor.storage(), seen.storage().nbytes());
      memcpy(tensor.storage().mutable_data(), seen.storage().data(), seen.storage().nbytes());
    }
    if (tensor.sizes() != seen.sizes() || tensor.strides() != seen.strides())
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(seen.sizes(), seen.strides(), seen.storage_offset());
  }

  void move_results() {
    for (size_t i = stack_->size() - op_.schema().returns().size(); i < stack_->size(); i++)
      (*stack_)[i] = mapped((*stack_)[i], [&](const Tensor& made) {
        for (auto& [tensor, seen] : written_)
          if (seen.is_same(made)) return tensor;
        return on_device(made, name_);
      });
  }

  const OperatorHandle& op_;
  std::string name_;
  DispatchKey key_;  // Of the CPU's kernel.
  Stack* stack_;
  std::vector<Tensor> read_;  // The stack may have had the last reference.
  std::vector<std::pair<Tensor, Tensor>> written_;
  std::optional<Device> device_;
  std::optional<at::Generator> random_;
  bool waits_;
};
}  // namespace pretend
