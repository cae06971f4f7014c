// The device's generator, which has a CPU generator for its state. As on CUDA, several may share one state.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "streams.h"

namespace pretend {

struct Random : GeneratorImpl {
  intrusive_ptr<GeneratorImpl> state;

  explicit Random(DeviceIndex index, intrusive_ptr<GeneratorImpl> state = make_intrusive<at::CPUGeneratorImpl>())
      : GeneratorImpl(Device(kCUDA, index < 0 ? device_now : index), DispatchKeySet(DispatchKey::CUDA)), state(state) {}

  void set_current_seed(uint64_t seed) override { state->set_current_seed(seed); }
  uint64_t current_seed() const override { return state->current_seed(); }
  uint64_t seed() override { return state->seed(); }
  void set_offset(uint64_t offset) override { state->set_offset(offset); }
  uint64_t get_offset() const override { return state->get_offset(); }
  void set_state(const TensorImpl& values) override { state->set_state(values); }
  intrusive_ptr<TensorImpl> get_state() const override { return state->get_state(); }
  void graphsafe_set_state(const intrusive_ptr<GeneratorImpl>& other) override { state = ((Random&)*other).state; }
  intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override { return make_intrusive<Random>(-1, state); }
  GeneratorImpl* clone_impl() const override { return new Random(-1, state->clone()); }
};

// A rank uses one device, so one generator does for all.
const at::Generator& default_random() {
  static auto generator = at::make_generator<Random>(-1);
  return generator;
}

std::string random_state() {
  auto state = default_random().get_state();
  return {(const char*)state.const_data_ptr(), state.nbytes()};
}

void set_random_state(const std::string& state) {
  auto generator = default_random();
  auto like = generator.get_state();
  state.copy((char*)like.mutable_data_ptr(), state.size());
  generator.set_state(like);
}
}  // namespace pretend
