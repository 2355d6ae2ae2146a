#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "orttraining/session/lazy_output.h"
#include "orttraining/session/session.h"
#include "python/bindings/python_replay.h"
#include "python/bindings/values.h"

namespace lowtide {

// Calls `run` with the inputs, a place for lazy outputs, and the replay.
template <typename Run>
pybind11::list forward_with(const pybind11::sequence& arguments, pybind11::object replay,
                            const Run& run) {
  const std::vector<c10::IValue> inputs = inputs_from(arguments);
  const std::shared_ptr<EagerReplay> eager = make_replay(std::move(replay));
  LazyOutputs lazy;
  pybind11::list results = list_of(running([&] { return run(inputs, &lazy, eager); }));
  for (const auto& [position, output] : lazy) results[position] = pybind11::cast(output);
  return results;
}

}  // namespace lowtide
