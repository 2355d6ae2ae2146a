#pragma once

#include <string>
#include <vector>

#include "core/ir/graph.h"
#include "core/schedule/program.h"

namespace lowtide {

// Neighbouring steps that can be recorded as one graph of launches.
struct Stretch {
  struct Output {
    SlotId slot = kNone;
    bool escapes = false;  // It may reach the caller, autograd or Python, who must get a copy.
  };

  int first = kNone;  // Its first kernel.
  // What a recording runs, in order: its kernels and views, and the earlier views that they read.
  std::vector<int> steps;
  std::vector<SlotId> inputs;  // Storages.
  std::vector<Output> outputs;
};

struct Stretches {
  std::vector<Stretch> all;
  // By step: the stretch whose replay stands for it, or kNone. Gradients are handed over, and the
  // views that are read later are made, as they always are.
  std::vector<int> replaced_by;
};

// Splits the steps that run in the forward pass, or with `selection` in that backward pass, at each
// one that is not known to be only launches on `device`. Short stretches are left out.
Stretches find_stretches(const Graph& graph, const Program& program, const std::string& device,
                         const std::vector<bool>* selection = nullptr);

}  // namespace lowtide
