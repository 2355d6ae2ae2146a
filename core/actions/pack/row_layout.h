#pragma once

#include <optional>
#include <vector>

#include "core/ir/graph.h"

// Where a tensor has the positions of a batch of sequences, and which ops keep them apart.
namespace lowtide::packing {

// A row is one position of one sequence.
struct Rows {
  Expr batch, length;
  [[nodiscard]] Expr count() const { return batch * length; }
  bool operator==(const Rows&) const = default;
};

// Two dimensions of a tensor. Where they are one, it runs through each sequence in turn. In an
// operand that is broadcast, they may have one element or lie before the first.
struct Layout {
  int batch = 0, length = 1;
  [[nodiscard]] bool is_flat() const { return batch == length; }
  auto operator<=>(const Layout&) const = default;
};
inline constexpr Layout kFlatRows{0, 0}, kFlatColumns{1, 1}, kHeadsLayout{0, 2};

using Layouts = std::vector<std::optional<Layout>>;  // Nothing for a tensor without rows.

// How a node treats rows independently. A result without rows is a sum over them.
struct RowWise {
  Layouts operands;
  Layouts results;  // By defined value.
};

bool has_rows(const Value& value, Layout layout, const Rows& rows);

// It joins one tensor to empty ones, as a new cache of keys and values does, along any dimension.
bool is_copy_by_cat(const Graph& graph, const Node& node);

// The layout of a view's results. Nothing if the view drops rows or mixes them up.
std::optional<Layout> viewed_layout(const Graph& graph, const Node& view, Layout source,
                                    const Rows& rows);
// For a reshape that puts the heads into the batch, or takes them out: where the length goes.
std::optional<int> regrouped_length(const Value& from, const Value& to, int length);

// The rule for a node whose operand at `position` has that layout. Nothing if none is known. Only
// with `may_sum` does it give a result without rows.
std::optional<RowWise> row_wise(const Graph& graph, const Node& node, std::size_t position,
                                Layout layout, const Rows& rows, bool may_sum);

// The type of the tensor as one sequence of `count` rows, in the same order in memory. Nothing if
// another of its sizes varies, or its rows overlap. `sizes` may be any that the graph is valid for.
std::optional<Value> packed_type(const Graph& graph, ValueId value, Layout layout, const Rows& rows,
                                 const Expr& count, const Bindings& sizes);

}  // namespace lowtide::packing
