// CUDA's rules for stream capture, and what a capture records.
//
// A real capture runs nothing. This one runs each kernel, for the shapes of its results, and undoes it at the end: older
// memory gets its values back, and the graph's own is NaN until the first replay.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "memory.h"

namespace pretend {

struct Launch {
  OperatorHandle op;
  torch::jit::Stack arguments, results;  // Tensors on the device are only addresses.
  std::string random_before, random_after;
};

struct Graph {
  std::shared_ptr<Pool> pool = std::make_shared<Pool>();
  std::vector<Launch> launches;
  std::map<char*, int64_t> serials;  // Of the blocks that it uses.
  std::string random_at_start, random_at_end;
  std::map<std::string, std::string> states;  // The generator's, from the capture's to those of the current replay.
};

struct Capture {
  Graph* graph;
  StreamId origin;
  std::set<StreamId> streams;
  std::map<char*, std::string> overwritten;
};

auto& capture = *new std::optional<Capture>;

bool is_capturing(StreamId stream) {
  Lock lock(mutex);
  return capture && capture->streams.count(stream);
}

void refuse_in_capture(StreamId stream, const std::string& op) {
  TORCH_CHECK(!is_capturing(stream), "operation not permitted when stream is capturing: ", op);
}

void capture_use(const Tensor& tensor, bool writes, const std::string& op) {
  Lock lock(mutex);
  auto it = capture ? block_at(tensor.storage().data()) : blocks.end();
  if (it == blocks.end()) return;
  // A GPU would run it now, and leave it out of the graph.
  TORCH_CHECK(is_capturing(stream_now), op, " ran during a capture on stream ", stream_now, ", which is no part of it");
  auto& [address, block] = *it;
  capture->graph->serials[address] = block.serial;
  if (writes && block.pool.lock() != pool_now) capture->overwritten.try_emplace(address, address, block.size);
}

void begin_capture(Graph* graph) {
  TORCH_CHECK(stream_now != 0, "CUDA graphs must be captured on a non-default stream");
  reach(clock_of_device());
  Lock lock(mutex);
  TORCH_CHECK(!capture, "a capture is under way");
  capture = {graph, stream_now, {stream_now}};
  pool_now = graph->pool;
}

void end_capture() {
  reach(clock_of_device());
  Lock lock(mutex);
  Capture ended = std::exchange(capture, std::nullopt).value();
  auto pool = std::exchange(pool_now, nullptr);
  for (auto& [address, block] : blocks) {
    auto old = ended.overwritten.find(address);
    if (block.pool.lock() == pool) memset(address, 0xFF, block.size);
    else if (old != ended.overwritten.end() && ended.graph->serials[address] == block.serial)
      old->second.copy(address, block.size);
  }
  for (auto stream : ended.streams)
    TORCH_CHECK(covers(clocks[ended.origin], stream, clocks[stream][stream]), "capturing stream has unjoined work");
  for (auto stream : ended.streams) merge(host, {{stream, clocks[stream][stream]}});  // None of it has run.
}

void check_memory_of(const Graph& graph) {
  Lock lock(mutex);
  for (auto [address, serial] : graph.serials)
    TORCH_CHECK(blocks.count(address) && blocks[address].serial == serial, "a graph uses memory that has been freed");
}
}  // namespace pretend
