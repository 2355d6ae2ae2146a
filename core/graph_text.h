#pragma once

#include <string>
#include <string_view>

#include "core/graph.h"

namespace lowtide {

inline constexpr int kGraphTextVersion = 1;

// The text form of docs/graph-format.md. Parsing what was printed gives the same graph.
std::string to_text(const Graph& graph);

// Returns a verified graph. Throws GraphError with the line and column of the fault.
Graph parse_graph(std::string_view text);

}  // namespace lowtide
