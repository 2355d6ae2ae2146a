#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/actions/pack/pack_rows.h"

namespace lowtide::packing {

struct Packing {
  std::vector<Record> records;  // One, or none.
  std::optional<RowFlow> flow;  // What that record leads to.
  // Why padding is computed. Unless outputs may be zeroed, empty too if no mask could mark any.
  std::string reason;
};

// Finds the rows whose padding can be left out. Of several sets, as an encoder and a decoder have,
// it takes the one with the most products. It comes before every other pass, since the packed graph
// has other inputs. Only with `may_zero_outputs` may an output show a padded position.
Packing find_packing(const Graph& graph, bool may_zero_outputs);

}  // namespace lowtide::packing
