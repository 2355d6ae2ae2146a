#pragma once

#include <cstdint>
#include <vector>

#include "core/actions/chunk/query_axis.h"
#include "core/ir/graph_editor.h"

namespace lowtide {

// The backward of a fused attention kernel, as a loop over its heads. One row of the loop is a head
// of keys with all the heads of queries that share it. If there is only one head of keys, a row is
// a head of queries, and the gradients of the keys and values are sums.
struct HeadGroups {
  // Throws Unchunkable for any other node, for dropout, and for a mask that differs among the
  // heads.
  HeadGroups(const Graph& graph, NodeId node);

  NodeId node;
  const FusedAttention* kernel;
  std::int64_t count = 0;    // The rows.
  std::int64_t queries = 0;  // Their heads in each row.
  std::int64_t keys = 0;     // The same: one, or none if every row reads all of them.
};

// Replaces the kernel by a `lowtide.chunked` node that takes `rows` of them at a time. `before` is
// the graph in which the groups were found.
void rewrite_in_head_groups(const Graph& before, const HeadGroups& groups, std::int64_t rows,
                            Graph& graph, GraphEditor& editor);

}  // namespace lowtide
