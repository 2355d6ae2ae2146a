#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/ir/graph.h"
#include "core/schedule/simulate.h"

namespace lowtide {

// The arguments of a `lowtide.chunked` node, beside its operands.
//
// An input or output of the body that has `symbol` among its sizes holds one chunk of the rows of
// its operand or result. If the sizes before it are all 1, the rows are those dimensions flattened,
// and else they are that dimension alone. A size that is a multiple of `symbol` has so many entries
// of that dimension for each row. Any other input is the whole operand; any other output is summed.
struct ChunkedNode {
  enum class Mode : std::uint8_t {
    kRun,
    // These two give placeholders, and their bodies run when the caller asks: see LazyOutputSpec.
    kValues,
    kPullback,
  };

  struct Result {
    std::string dtype;
    std::vector<Expr> shape;
  };

  Mode mode = Mode::kRun;
  Expr rows;
  std::int64_t chunk_rows = 1;
  std::string symbol;
  // The position of a boolean operand. Rows where it is false are skipped, and give zeros.
  int mask = kNone;
  int repeats = 0;  // The body's first nodes, which another node has run before.
  // Of a pullback: nodes of the graph also give the output a gradient, which takes another way.
  bool partial = false;
  std::vector<Result> results;

  // Throws GraphError unless the node is a well-formed chunked one.
  static ChunkedNode of(const Node& node);
  [[nodiscard]] std::vector<Argument> arguments(const std::vector<ValueId>& operands,
                                                const Graph& body) const;
  // The dimension of one of the body's values that runs over the chunk's rows, or kNone.
  [[nodiscard]] int row_axis(const Value& value) const;
  // How many entries of such a dimension belong to one row. Zero for any other size.
  [[nodiscard]] std::int64_t entries_per_row(const Expr& size) const;
  // Until it is measured: the body's rows at its peak, and the sums that are wider than their
  // results.
  [[nodiscard]] Expr workspace(const Graph& body) const;
};

// Adds the symbol for the rows of one chunk, under a name that starts with `stem`.
Symbol declare_chunk_rows(Graph& graph, const std::string& stem, const Expr& rows,
                          std::int64_t chunk_rows);
// The node for that loop. It fills in `loop.results`.
Node loop_node(const Graph& graph, ChunkedNode loop, std::shared_ptr<const Body> body,
               const std::vector<ValueId>& operands, const std::vector<ValueId>& results);

// An output that the graph does not compute. In its place it returns a placeholder, and after its
// own outputs all that is needed to compute any of the rows.
struct LazyOutputSpec {
  int output = kNone;
  NodeId values = kNone;
  // Turns rows of the output's gradient, its first operand, into gradients for the ports. kNone if
  // the output has no gradient.
  NodeId pullback = kNone;
  // Outputs that are only there to receive those gradients, one per result of the pullback.
  std::vector<int> ports;
  std::vector<int> sources;  // The outputs that are operands of the two nodes.
};

std::vector<LazyOutputSpec> lazy_outputs(const Graph& graph);

// What the caller's use of the captured outputs means for those of a chunked graph. Holding a lazy
// output is holding its sources; with `all_sources`, each counts as held.
Usage chunked_usage(const Graph& graph, const std::vector<LazyOutputSpec>& lazy,
                    const Usage& callers, bool all_sources = true);

// The index of the last output that is this value, or kNone.
int output_index(const Graph& graph, ValueId value);

// A value's dimensions from the innermost in memory to the outermost.
std::vector<std::size_t> memory_order(const Value& value, const Bindings& sizes);
// The strides of a tensor without gaps whose dimensions lie in that order.
std::vector<Expr> strides_in_order(const std::vector<Expr>& shape,
                                   const std::vector<std::size_t>& order);

// float32 for the dtypes that are too coarse to add many terms in; else the dtype itself.
std::string summing_dtype(const std::string& dtype);

}  // namespace lowtide
