#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "orttraining/executor/eager_replay.h"

namespace lowtide {

// For a `Replay` of lowtide/_replay.py. Null for None.
std::shared_ptr<EagerReplay> make_replay(pybind11::object replay);

}  // namespace lowtide
