// When work is over. Kernels run at once, so a stream is only a clock, which says how much of each stream's work it
// has waited for. That is enough to tell whether two uses of a buffer would have been ordered on a GPU.
//
// Collectives alone take time. What follows one on a stream, or waits for that stream, blocks until it has finished.
#pragma once

#include <c10/core/Stream.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>

// The interpreter has these, so the build needs no headers of Python's.
extern "C" int PyGILState_Check();
extern "C" void* PyEval_SaveThread();
extern "C" void PyEval_RestoreThread(void*);

namespace pretend {
using namespace c10;

using Clock = std::map<StreamId, int64_t>;
using Lock = std::unique_lock<std::recursive_mutex>;

struct Collective {
  StreamId stream;
  int64_t time;
  Clock after;
};

enum SyncMode { ALLOW, WARN, REFUSE };

thread_local DeviceIndex device_now = 0;
thread_local StreamId stream_now = 0;
std::atomic<int64_t> sync_mode = ALLOW, syncs = 0, tickets = 0;

// Never destroyed, since tensors are still being freed when the process exits.
auto& mutex = *new std::recursive_mutex;
auto& progress = *new std::condition_variable_any;
auto& clocks = *new std::map<StreamId, Clock>;
auto& host = *new Clock;
auto& unfinished = *new std::map<int64_t, Collective>;

void merge(Clock& into, const Clock& other) {
  for (auto [stream, time] : other) into[stream] = std::max(into[stream], time);
}

bool covers(const Clock& clock, StreamId stream, int64_t time) {
  auto found = clock.find(stream);
  return found != clock.end() && found->second >= time;
}

int64_t tick() {
  Lock lock(mutex);
  return ++clocks[stream_now][stream_now];
}

Clock clock_of(StreamId stream) {
  Lock lock(mutex);
  return clocks[stream];
}

Clock clock_of_device() {
  Lock lock(mutex);
  Clock all;
  for (auto& [_, clock] : clocks) merge(all, clock);
  return all;
}

bool is_reached(const Clock& clock) {
  Lock lock(mutex);
  return std::ranges::none_of(unfinished, [&](auto& it) { return covers(clock, it.second.stream, it.second.time); });
}

// The caller must not hold the mutex.
void reach(const Clock& clock) {
  if (is_reached(clock)) return;
  void* python = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  {
    Lock lock(mutex);
    progress.wait(lock, [&] { return is_reached(clock); });
  }
  if (python) PyEval_RestoreThread(python);
}

void host_reaches(const Clock& clock) {
  syncs++;
  reach(clock);
  Lock lock(mutex);
  merge(host, clock);
}

// As on a GPU, the debug mode sees a wait for a stream, and not one for an event or for the whole device.
void host_waits_for(StreamId stream, const std::string& op) {
  TORCH_CHECK(sync_mode != REFUSE, "called a synchronizing CUDA operation: ", op);
  if (sync_mode == WARN) TORCH_WARN("called a synchronizing CUDA operation: ", op);
  host_reaches(clock_of(stream));
}

int64_t queue_collective() {
  Lock lock(mutex);
  Clock after = clocks[stream_now];
  unfinished[++tickets] = {stream_now, tick(), after};
  return tickets;
}

void await_turn(int64_t ticket) {
  Lock lock(mutex);
  Clock after = unfinished.at(ticket).after;
  lock.unlock();
  reach(after);
}

void finish_collective(int64_t ticket) {
  Lock lock(mutex);
  unfinished.erase(ticket);
  progress.notify_all();
}
}  // namespace pretend
