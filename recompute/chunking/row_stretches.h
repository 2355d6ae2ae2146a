#pragma once

#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "recompute/chunking/regions.h"

namespace lowtide {

// The products that have the same rows, of one or more sequences.
struct SequenceRows {
  Expr rows;
  Context context;
};

// Nodes of both passes that treat those rows independently: norms, projections and adapters,
// whether or not they widen the rows.
struct RowStretch {
  std::vector<NodeId> nodes;    // A product first.
  std::vector<ValueId> hidden;  // The storages that chunking removes.
  Context context;
};

// A graph's stretches. They are looked for when a context is first long, so that a graph whose
// length is a symbol pays nothing for them before that.
class RowStretches {
 public:
  // A stretch hides none of the `kept` storages.
  RowStretches(std::vector<SequenceRows> sequences, std::set<std::string> kept);

  // Those whose context is long at these sizes. Each holds an MLP of `regions` whole or not at all,
  // and has no node of a head. Every call must give the same graph and regions.
  [[nodiscard]] std::vector<const RowStretch*> at(const Graph& graph,
                                                  const std::vector<WideRegion>& regions,
                                                  const Bindings& sizes) const;

 private:
  std::vector<SequenceRows> sequences_;
  std::set<std::string> kept_;
  mutable std::once_flag is_found_;
  mutable std::vector<RowStretch> found_;
};

// One region that stands for all the stretches, unless no context can be long.
std::optional<WideRegion> find_stretch_region(const Graph& graph,
                                              const std::set<std::string>& kept);

}  // namespace lowtide
