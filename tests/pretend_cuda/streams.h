// Devices, streams and events, through the interface that autograd and `torch.Stream` use.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "capture.h"

namespace pretend {
constexpr DeviceIndex DEVICES = 4;
std::atomic<StreamId> streams = 0;

struct Mark {
  Clock clock;
  bool is_captured;
  std::chrono::steady_clock::time_point when = std::chrono::steady_clock::now();
};

struct Streams : impl::DeviceGuardImplInterface {
  static Stream stream(Device device, StreamId id) {
    return Stream(Stream::UNSAFE, device.has_index() ? device : Device(kCUDA, device_now), id);
  }

  static Clock clock_for_host(void* event) {
    Lock lock(mutex);
    if (!event) return {};
    TORCH_CHECK(!((Mark*)event)->is_captured, "operation not permitted on an event last recorded in a capturing stream");
    return ((Mark*)event)->clock;
  }

  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return {kCUDA, device_now}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) device_now = device.index();
  }

  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return stream(device, stream_now); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream(device, ++streams); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return stream(device, ++streams); }
  Stream exchangeStream(Stream to) const override { return stream(to.device(), std::exchange(stream_now, to.id())); }
  bool isStreamCapturing(const Stream& stream) const { return is_capturing(stream.id()); }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete (Mark*)event; }

  void record(void** event, const Stream& stream, DeviceIndex, EventFlag) const override {
    Lock lock(mutex);
    Mark mark{clocks[stream.id()], is_capturing(stream.id())};
    if (*event) *(Mark*)*event = mark;
    else *event = new Mark(mark);
  }

  void block(void* event, const Stream& stream) const override {
    Lock lock(mutex);
    if (!event) return;
    auto& mark = *(Mark*)event;
    TORCH_CHECK(mark.is_captured || !is_capturing(stream.id()), "dependency created on uncaptured work in another stream");
    if (mark.is_captured && capture) {
      TORCH_CHECK(stream.id() != 0, "operation would make the legacy stream depend on a capturing blocking stream");
      capture->streams.insert(stream.id());
    }
    merge(clocks[stream.id()], mark.clock);
  }

  bool queryEvent(void* event) const override { return is_reached(clock_for_host(event)); }
  bool queryStream(const Stream& stream) const override { return is_reached(clock_of(stream.id())); }
  void synchronizeEvent(void* event) const override { host_reaches(clock_for_host(event)); }

  void synchronizeStream(const Stream& stream) const override {
    refuse_in_capture(stream.id(), "synchronize");
    host_waits_for(stream.id(), "synchronize");
  }

  void synchronizeDevice(DeviceIndex) const override {
    refuse_in_capture(stream_now, "synchronize");
    host_reaches(clock_of_device());
  }

  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(((Mark*)end)->when - ((Mark*)start)->when).count();
  }

  void recordDataPtrOnStream(const DataPtr& data, const Stream& stream) const override {
    record_stream(data, stream.id());
  }
};
}  // namespace pretend
