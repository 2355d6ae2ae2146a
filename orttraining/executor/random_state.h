#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace lowtide {

// The states of some devices' default generators at one moment.
class RandomState {
 public:
  explicit RandomState(std::span<const c10::Device> devices);

  void restore() const;
  // The states that the same generators have now.
  [[nodiscard]] RandomState current() const;

 private:
  RandomState() = default;
  void save(at::Generator generator);

  // Not tensors, which on a CPU would add to the memory that is planned.
  std::vector<std::pair<at::Generator, std::vector<std::uint8_t>>> states_;
};

// While it lives, the generators repeat what they drew after `state`; then they go on as before.
class RandomReplay {
 public:
  explicit RandomReplay(const RandomState& state) : resume_(state.current()) { state.restore(); }
  RandomReplay(const RandomReplay&) = delete;
  RandomReplay& operator=(const RandomReplay&) = delete;
  ~RandomReplay() { resume_.restore(); }

 private:
  RandomState resume_;
};

}  // namespace lowtide
