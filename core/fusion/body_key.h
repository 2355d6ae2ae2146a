#pragma once

#include <string>
#include <vector>

#include "core/ir/graph.h"

namespace lowtide::fusion {

// Two bodies have equal `structure` if they compute the same, whatever their values and symbols are
// called and wherever they come from.
struct BodyKey {
  std::string structure;
  std::vector<std::string> symbols;  // All that it uses. Those of equal bodies match by position.
};

BodyKey body_key(const Graph& body);

}  // namespace lowtide::fusion
