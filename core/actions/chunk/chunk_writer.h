#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/actions/chunk/chunk_node.h"
#include "core/actions/chunk/chunk_region.h"
#include "core/ir/graph_editor.h"

namespace lowtide {

// Adds the nodes that replace one region, on the region's device.
class ChunkWriter {
 public:
  // Declares the symbol for the rows of a chunk.
  ChunkWriter(Graph& graph, GraphEditor& editor, const ChunkRegion& region,
              std::int64_t chunk_rows);

  [[nodiscard]] const Symbol& symbol() const { return symbol_; }
  [[nodiscard]] ChunkedNode loop(ChunkedNode::Mode mode) const;

  ValueId tensor(const std::string& dtype, std::vector<Expr> shape);
  // One element, repeated.
  ValueId placeholder(const std::string& dtype, std::vector<Expr> shape);
  ValueId emit(std::string op, std::vector<Argument> arguments, const std::string& dtype,
               std::vector<Expr> shape);
  // The result has the shape of `model`, and its dtype unless one is given.
  ValueId like(ValueId model, std::string op, std::vector<Argument> arguments,
               std::string dtype = "");
  ValueId cast(ValueId value, const std::string& dtype);
  void add_loop(ChunkedNode loop, std::shared_ptr<const Body> body,
                const std::vector<ValueId>& operands, const std::vector<ValueId>& results);
  // Gives `old`, whose node is erased, the contents of `value`, which this writer has made.
  // Returns what stands for `value` from then on.
  ValueId become(ValueId old, ValueId value);

  // With a crop, the loop runs over the rows that it leaves. These convert to them and back.
  ValueId cropped(ValueId value, RowAxis axis);
  [[nodiscard]] std::vector<Expr> cropped_shape(const Value& whole) const;
  ValueId uncropped(ValueId value, const Value& whole);

  NodeId anchor;  // See GraphEditor::add_node().

 private:
  ValueId view(std::string op, std::vector<Argument> arguments, std::vector<Expr> shape,
               std::vector<Expr> strides);
  ValueId packed(ValueId value);

  Graph& graph_;
  GraphEditor& editor_;
  const ChunkRegion& region_;
  std::int64_t chunk_rows_;
  std::string name_, device_;
  Symbol symbol_;
  std::size_t first_node_;
};

}  // namespace lowtide
