// Runs an operator, and records it during a capture. A replay runs the records again, on the same addresses.
#pragma once

#include "kernels.h"

namespace pretend {

// A scalar on the host is part of the record. Pinned memory is read again at each replay.
Stack as_recorded(ArrayRef<IValue> values) {
  Stack recorded;
  for (auto& value : values)
    recorded.push_back(mapped(value, [](const Tensor& tensor) {
      TORCH_CHECK_NOT_IMPLEMENTED(!tensor.is_sparse(), "the stand-in cannot capture a sparse tensor");
      Lock lock(mutex);
      if (tensor.is_cuda() || block_at(tensor.storage().data()) != blocks.end()) return at_address(tensor, tensor.device());
      TORCH_CHECK(tensor.dim() == 0, "cannot copy between CPU and CUDA tensors during a capture, unless they are pinned");
      Tensor copy = tensor_over(Storage({}, tensor.storage().nbytes(), GetAllocator(kCPU), true), tensor);
      memcpy(copy.storage().mutable_data(), tensor.storage().data(), tensor.storage().nbytes());
      return copy;
    }));
  return recorded;
}

template <DispatchKey key>
void launch(const OperatorHandle& op, Stack* stack) {
  auto& schema = op.schema();
  auto name = schema.name().substr(schema.name().find("::") + 2);
  if (touches_no_data(schema, name)) return op.redispatchBoxed(DispatchKeySet(key), stack);
  Kernel kernel(op, name, key, stack);
  if (!is_capturing(stream_now) || name.starts_with("empty")) return kernel.run();
  Stack arguments = torch::jit::last(*stack, schema.arguments().size()).vec();
  Launch record{op};
  bool is_random = op.hasTag(at::Tag::nondeterministic_seeded);
  if (is_random) record.random_before = random_state();
  kernel.run();
  if (is_random) record.random_after = random_state();
  record.arguments = as_recorded(arguments);
  record.results = as_recorded(torch::jit::last(*stack, schema.returns().size()));
  capture->graph->launches.push_back(record);
}

void copy_result(const IValue& to, const IValue& from) {
  for (size_t i = 0; to.isList() && i < to.toList().size(); i++) copy_result(to.toList().get(i), from.toList().get(i));
  if (!to.isTensor() || !to.toTensor().defined()) return;
  auto &target = to.toTensor().storage(), &source = from.toTensor().storage();
  if (target.data() == source.data()) return;
  note_use(to.toTensor(), true, "a replay");
  memcpy(target.mutable_data(), source.data(), std::min(target.nbytes(), source.nbytes()));
}

// Launches that drew from the same state in the capture, as a checkpoint's recomputation does, do so in a replay too.
void replay(Graph& graph, size_t from, size_t to) {
  for (size_t at = from; at < to; at++) {
    auto& record = graph.launches[at];
    bool is_random = !record.random_before.empty();
    if (is_random) set_random_state(graph.states.try_emplace(record.random_before, random_state()).first->second);
    Stack stack = record.arguments;
    launch<DispatchKey::CPU>(record.op, &stack);
    for (size_t i = 0; i < stack.size(); i++) copy_result(record.results[i], stack[i]);
    if (is_random) graph.states[record.random_after] = random_state();
  }
  if (to < graph.launches.size()) return;
  if (auto last = graph.states.find(graph.random_at_end); last != graph.states.end()) set_random_state(last->second);
  graph.states.clear();
}
}  // namespace pretend
