#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/ir/dataflow.h"
#include "core/ir/graph.h"
#include "core/ir/record.h"

// Takes casts, scales and sums out of the way of matrix products, or into them.
namespace lowtide {

// Its record names a cast that undoes a widening one. Its readers then read the original.
inline constexpr std::string_view kDropCastAction = "drop_cast";
// Its record names a multiplication by a number that only products read. It moves to their results.
inline constexpr std::string_view kScaleResultsAction = "scale_results";
// Its record names a sum of two terms, and the `mm` behind one of them, which becomes an `addmm`.
inline constexpr std::string_view kFoldSumAction = "fold_sum";

// One side of a sum: `scale` times all of a storage, which nothing else reads.
struct Term {
  ValueId value = kNone;
  NodeId maker = kNone;  // Of that storage.
  Expr scale = 1;
};

// What the actions need of their nodes, for the passes that decide and for checking their records.
class ProductPatterns {
 public:
  explicit ProductPatterns(const Graph& graph);

  // The value that this cast gives back, or kNone.
  [[nodiscard]] ValueId cast_back(NodeId cast) const;
  // The products that read this multiplication by a number. Empty if its scale cannot move.
  [[nodiscard]] std::vector<NodeId> scaled_products(NodeId multiplication) const;
  // Empty unless the node adds two terms of its own shape, and of its type unless it may promote.
  [[nodiscard]] std::vector<Term> terms(NodeId sum, bool may_promote = false) const;
  // Set if `reader` alone reads the storage of `value`, and all of it.
  [[nodiscard]] std::optional<Term> term(ValueId value, NodeId reader) const;
  // The `mm` that makes `product` can add `other` to its result.
  [[nodiscard]] bool can_add(const Term& product, const Term& other) const;
  // The node that makes the storage of `value`, if that is a reshape of all of it. Else kNone.
  [[nodiscard]] NodeId maker_of_all(ValueId value) const;
  // Wherever the storage `copy` is read, `source` still holds what it was copied from.
  [[nodiscard]] bool lasts_like(ValueId source, ValueId copy) const;
  [[nodiscard]] bool is_written(ValueId root) const;

 private:
  [[nodiscard]] bool is_private(ValueId root) const;
  [[nodiscard]] bool may_stand_for(ValueId source, ValueId copy) const;

  const Graph& graph_;
  Dataflow flow_;
  std::vector<bool> is_addressed_;  // By storage: an op or a view reaches into it by position.
};

// The factor of a multiplication of one tensor by a finite constant other than zero.
std::optional<Expr> constant_scale(const Graph& graph, NodeId node);

// The operand of a cast. kNone for any other node, and for kNone.
ValueId cast_source(const Graph& graph, NodeId node);
// result = other + scale * left @ right, written over `other` where that is no longer needed.
Node accumulating_product(const Term& other, ValueId left, ValueId right, const Expr& scale,
                          ValueId result);

void drop_cast(Graph& graph, std::span<const Record> records, std::vector<SkippedRecord>& skipped);
void scale_results(Graph& graph, std::span<const Record> records,
                   std::vector<SkippedRecord>& skipped);
void fold_sum(Graph& graph, std::span<const Record> records, std::vector<SkippedRecord>& skipped);

}  // namespace lowtide
