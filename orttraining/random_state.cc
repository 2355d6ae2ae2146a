#include "orttraining/random_state.h"

#include <ATen/Context.h>

#include <mutex>

namespace lowtide {

RandomState::RandomState(std::span<const c10::Device> devices) {
  for (const c10::Device device : devices) save(at::globalContext().defaultGenerator(device));
}

void RandomState::save(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  states_.emplace_back(generator, generator.get_state());
}

void RandomState::restore() const {
  for (const auto& [shared, state] : states_) {
    at::Generator generator = shared;
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }
}

RandomState RandomState::current() const {
  RandomState now;
  for (const auto& [generator, state] : states_) now.save(generator);
  return now;
}

}  // namespace lowtide
