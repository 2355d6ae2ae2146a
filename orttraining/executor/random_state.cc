#include "orttraining/executor/random_state.h"

#include <ATen/Context.h>
#include <ATen/ops/from_blob.h>

#include <mutex>

namespace lowtide {

RandomState::RandomState(std::span<const c10::Device> devices) {
  for (const c10::Device device : devices) save(at::globalContext().defaultGenerator(device));
}

void RandomState::save(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  const at::Tensor state = generator.get_state();
  const auto* bytes = state.const_data_ptr<std::uint8_t>();
  states_.emplace_back(generator, std::vector<std::uint8_t>(bytes, bytes + state.numel()));
}

void RandomState::restore() const {
  for (auto [generator, state] : states_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(at::from_blob(state.data(), {std::ssize(state)}, at::kByte));
  }
}

RandomState RandomState::current() const {
  RandomState now;
  for (const auto& [generator, state] : states_) now.save(generator);
  return now;
}

}  // namespace lowtide
