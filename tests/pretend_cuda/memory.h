// Device memory and pinned memory, both the host's own, with a record of which streams have used them.
// New memory is full of NaN. Freed memory counts as reused by the next allocation of the stream that it came from.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/alloc_cpu.h>

#include <set>

#include "order.h"

namespace pretend {
using at::Tensor;

struct Use {
  StreamId stream;
  int64_t time;
  bool writes;
  size_t from, to;
  std::string op;
};

// A graph's memory, which stays reserved for as long as the graph lives.
struct Pool {
  std::vector<void*> freed;
  ~Pool();
};

struct Block {
  int64_t serial;
  size_t size;
  bool is_pinned;
  StreamId home;
  std::weak_ptr<Pool> pool;
  std::set<StreamId> recorded;
  std::vector<Use> uses;
};

auto& blocks = *new std::map<char*, Block>;
auto& reusable = *new std::map<StreamId, std::vector<std::pair<int64_t, Use>>>;  // Unfinished uses of freed memory.
auto& early_frees = *new std::vector<std::string>;
auto& awaiting_collectives = *new std::vector<std::pair<void*, Clock>>;  // Freed, but a collective has yet to run.
auto& pool_now = *new std::shared_ptr<Pool>;
int64_t serials = 0, allocated = 0, peak = 0;

auto block_at(const void* address) {
  auto it = blocks.upper_bound((char*)address);
  if (it == blocks.begin()) return blocks.end();
  --it;
  return address < it->first + it->second.size ? it : blocks.end();
}

bool is_over(const Use& use, StreamId on) {
  return covers(clocks[on], use.stream, use.time) || covers(host, use.stream, use.time);
}

// A block may be the very memory that its stream freed before allocating it.
void note_reuse(const Block& block) {
  std::erase_if(reusable[block.home], [&](auto& it) {
    auto& [serial, use] = it;
    if (serial >= block.serial) return false;
    if (!is_over(use, stream_now))
      early_frees.push_back(str("memory of stream ", block.home, " reused under ", use.op, " on stream ", use.stream));
    return true;
  });
}

// Raises if an earlier use conflicts with this one, and the current stream has not waited for it.
void note_use(const Tensor& tensor, bool writes, const std::string& op) {
  Lock lock(mutex);
  auto it = tensor.numel() && !tensor._is_zerotensor() ? block_at(tensor.const_data_ptr()) : blocks.end();
  if (it == blocks.end()) return;
  size_t from = (const char*)tensor.const_data_ptr() - it->first;
  size_t to = from + tensor.itemsize();
  for (int d = 0; d < tensor.dim(); d++) to += (tensor.size(d) - 1) * tensor.stride(d) * tensor.itemsize();
  auto& uses = it->second.uses;
  if (uses.empty() && !it->second.is_pinned && it->second.pool.expired()) note_reuse(it->second);
  for (auto& use : uses) {
    bool conflicts = (writes || use.writes) && from < use.to && use.from < to;
    TORCH_CHECK(!conflicts || is_over(use, stream_now), "race: ", op, " on stream ", stream_now,
                " does not wait for ", use.op, " on stream ", use.stream);
  }
  std::erase_if(uses, [&](Use& use) {
    return from <= use.from && use.to <= to && (writes || (!use.writes && use.stream == stream_now));
  });
  uses.push_back({stream_now, tick(), writes, from, to, op});
}

void record_stream(const DataPtr& data, StreamId stream) {
  Lock lock(mutex);
  if (auto it = block_at(data.get()); it != blocks.end()) it->second.recorded.insert(stream);
}

void give_back(void* address) {
  Lock lock(mutex);
  blocks.erase((char*)address);
  awaiting_collectives.emplace_back(address, clock_of_device());
  std::erase_if(awaiting_collectives, [](auto& it) {
    bool is_free = is_reached(it.second);
    if (is_free) free_cpu(it.first);
    return is_free;
  });
}

Pool::~Pool() {
  std::ranges::for_each(freed, give_back);
}

void release(void* address) {
  if (!address) return;
  Lock lock(mutex);
  auto& block = blocks.at((char*)address);
  for (auto& use : block.uses)  // The allocator of pinned memory waits for the copies by itself.
    if (!block.is_pinned && block.pool.expired() && !block.recorded.count(use.stream) && !is_over(use, block.home))
      reusable[block.home].emplace_back(serials, use);
  if (!block.is_pinned) allocated -= block.size;
  if (auto pool = block.pool.lock()) return pool->freed.push_back(address);
  give_back(address);
}

struct Memory : Allocator {
  bool is_pinned;

  explicit Memory(bool is_pinned) : is_pinned(is_pinned) {}

  DataPtr allocate(size_t size) override {
    void* address = size ? memset(alloc_cpu(size), 0xFF, size) : nullptr;
    Lock lock(mutex);
    if (address) blocks[(char*)address] = {++serials, size, is_pinned, stream_now, is_pinned ? nullptr : pool_now};
    // PyTorch's pinned memory has a context that is not its address, and so cannot be copied on write.
    if (is_pinned) return {address, new void*(address), release_boxed, kCPU};
    allocated += size;
    peak = std::max(peak, allocated);
    return {address, address, release, Device(kCUDA, device_now)};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    reach(clock_of(stream_now));
    memcpy(to, from, size);
  }

  static void release_boxed(void* box) {
    release(*(void**)box);
    delete (void**)box;
  }
};

auto& device_memory = *new Memory(false);
auto& pinned_memory = *new Memory(true);

Tensor tensor_over(Storage storage, const Tensor& like) {
  auto key = storage.device_type() == kCUDA ? DispatchKey::CUDA : DispatchKey::CPU;
  auto tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// The same memory, as a kernel has it: by its address, which keeps nothing alive.
Tensor at_address(const Tensor& tensor, Device device) {
  auto& storage = tensor.storage();
  DataPtr data(const_cast<void*>(storage.data()), device);
  return tensor_over(Storage({}, storage.nbytes(), std::move(data), GetAllocator(device.type()), true), tensor);
}

void resize_storage(const Storage& storage, size_t size) {
  DataPtr data = device_memory.allocate(size);
  if (size_t kept = std::min(size, storage.nbytes())) device_memory.copy_data(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}
}  // namespace pretend
