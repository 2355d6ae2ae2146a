#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/ir/graph.h"
#include "core/text/line_reader.h"

namespace lowtide {

// Builds one graph, or one body, from items in the text form. The ONNX reader feeds it too.
// Faults throw GraphError.
class GraphParser {
 public:
  static constexpr int kMaxBodyDepth = 8;

  // For a body, `outer` has just read the node that it belongs to.
  explicit GraphParser(GraphParser* outer = nullptr);

  // A symbol, scope, input, output, phase or node.
  void read_item(LineReader& in);
  // False, with nothing read, unless a symbol or a scope comes next.
  bool read_declaration(LineReader& in);
  // These two begin after their keyword.
  ValueId read_input(LineReader& in);
  void read_output(LineReader& in, ValueId value);
  // In the node's text, `$N` stands for `operands[N]`.
  Node& read_node(LineReader& in, Phase phase, std::span<const ValueId> operands = {});
  // What follows the keyword `body`.
  void read_body_header(LineReader& in);

  // Returns the verified graph.
  Graph finish();
  // Gives the verified body to its node.
  void finish_body();

 private:
  void read_result(LineReader& in, Node& node);
  Argument argument(LineReader& in, int depth) const;
  ValueId reference(LineReader& in) const;
  [[nodiscard]] ValueId find(const std::string& name) const;
  ValueId definition(LineReader& in, std::string name, NodeId producer);
  void read_tensor_type(LineReader& in, Value& value) const;
  template <typename Item>
  void inherit(std::vector<Item> Graph::* items);

  GraphParser* outer_;
  int depth_;
  Graph graph_;
  std::vector<int> reusable_, recomputed_from_;
  std::unordered_map<std::string, ValueId> ids_;
  std::span<const ValueId> operands_;
  Phase phase_ = Phase::kForward;
  std::size_t inherited_bytes_ = 0;  // Counted in the outermost parser.
};

}  // namespace lowtide
