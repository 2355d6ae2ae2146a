#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "core/ir/graph.h"

namespace lowtide {

class RowStretches;

// The positions of one sequence, and the model's features at each.
struct Context {
  Expr length, width;

  // Only then do a layer's activations outweigh its weights, whatever the batch.
  [[nodiscard]] bool is_long(const Bindings& sizes) const;
  [[nodiscard]] bool may_be_long() const;
};

// A matrix product that widens its rows, and every node of both passes that touches a tensor which
// is that wide, as far as such tensors lead.
struct WideRegion {
  // In the order in which they are chunked. In an MLP, a product narrows the rows again. The last
  // two are for long contexts, need not widen anything, and are listed only if they can be chunked.
  enum class Kind : std::uint8_t { kHead, kScores, kMlp, kStretches, kKernel };

  Kind kind = Kind::kHead;
  std::vector<NodeId> nodes;  // The product first.
  std::vector<ValueId> wide;  // The storages that chunking removes.
  std::string refusal;        // Why it cannot be chunked. Empty if it can.
  bool is_kept = false;       // That reason is the user's plan.
  bool early = false;         // Its backward should run in the forward pass.
  bool skips = false;         // Neither pass needs the rows that its loss ignores.
  Context context;            // Of a kernel.
  // Of the one region that stands for them, which has no nodes itself.
  std::shared_ptr<const RowStretches> stretches;
};

// `kept` names storages that a plan says to keep.
std::vector<WideRegion> find_wide_regions(const Graph& graph,
                                          const std::set<std::string>& kept = {});

}  // namespace lowtide
