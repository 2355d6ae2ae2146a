#include "core/actions/chunk/chunk_rewrite.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/actions/chunk/chunk_body.h"
#include "core/actions/chunk/chunk_node.h"
#include "core/actions/chunk/chunk_ops.h"
#include "core/actions/chunk/chunk_writer.h"
#include "core/actions/node_builder.h"

namespace lowtide {
namespace {

using Mode = ChunkedNode::Mode;

// What the caller's ops on a lazy output may take, in chunks of it in float32.
constexpr std::int64_t kChunksOfTheCaller = 3;

class Rewrite {
 public:
  Rewrite(const Graph& before, const ChunkRegion& region, std::int64_t chunk_rows, Graph& graph,
          GraphEditor& editor)
      : before_(before),
        region_(region),
        graph_(graph),
        editor_(editor),
        out_(graph, editor, region, chunk_rows) {}

  void run(bool early) {
    NodeId first_backward = kNone;
    for (const auto& [n, use] : region_.uses) {
      editor_.erase(n);
      if (before_.nodes[n].op == kNllLoss) count_labels(n);
      if (first_backward == kNone && before_.nodes[n].phase == Phase::kBackward) first_backward = n;
    }
    const std::vector<ValueId> ports =
        region_.lazy_output == kNone ? std::vector<ValueId>() : defer();

    std::vector<ValueId> results = region_.forward_results;
    const auto forward_count = std::ssize(results);
    if (early) {
      copy_lead();
      std::ranges::copy(region_.backward_results, std::back_inserter(results));
    }
    std::vector<ValueId> made = loop(results, {}, region_.masks_forward);
    for (int i = 0; i < forward_count; ++i) finish_forward(results[i], made[i]);
    made.erase(made.begin(), made.begin() + forward_count);
    if (first_backward == kNone) return;

    out_.anchor = first_backward;
    if (early) {
      const ValueId scale = incoming_scale();
      for (ValueId& unit : made)
        unit = out_.like(unit, "aten.mul.Tensor", {arg::value(unit), arg::value(scale)});
    } else {
      const std::set given(region_.forward_results.begin(), region_.forward_results.end());
      made = loop(region_.backward_results, given, true);
    }
    finish_backward(made, ports);
  }

 private:
  // A loss's total weight, and which rows it scores, follow from the labels alone.
  void count_labels(NodeId n) {
    const Node& loss = before_.nodes[n];
    const std::vector<ValueId> read = operands(loss);
    const std::string dtype = summing_dtype(before_.values[read[0]].dtype);
    const ValueId labels = read[1];
    ValueId terms = scored_[n] =
        out_.like(labels, "aten.ne.Scalar", {arg::value(labels), loss.arguments[4]}, "bool");
    if (read.size() == 3) {
      const std::string& type = before_.values[read[2]].dtype;
      const ValueId safe =
          out_.like(labels, "aten.mul.Tensor", {arg::value(labels), arg::value(terms)});
      const ValueId weights = out_.like(labels, "aten.index_select.default",
                                        {arg::value(read[2]), {Expr(0)}, arg::value(safe)}, type);
      terms = out_.like(weights, "aten.mul.Tensor", {arg::value(weights), arg::value(terms)});
    }
    totals_[n] = out_.emit("aten.sum.default", {arg::value(terms), {dtype}}, dtype, {});
    if (loss.results[1] != kNone) totals_[n] = out_.become(loss.results[1], totals_[n]);
  }

  std::vector<ValueId> loop(const std::vector<ValueId>& results, const std::set<ValueId>& given,
                            bool may_skip) {
    if (results.empty()) return {};
    ChunkBody body(before_, region_, out_.symbol(), given);
    ChunkedNode node = out_.loop(Mode::kRun);
    if (may_skip && region_.masking_loss != kNone) {
      const ValueId mask = scored_.at(region_.masking_loss);
      node.mask = body.add_operand({mask, 0, true}, graph_.values[mask]);
    }
    if (region_.has_groups) {
      const Expr rows = region_.rules.rows();
      const Argument device{before_.values[defined_values(before_.nodes[region_.seed])[0]].device};
      const ValueId numbers = out_.emit(
          "aten.arange.default", {{rows}, arg::word("int32"), {}, device, {}}, "int32", {rows});
      body.number_rows(numbers, graph_.values[numbers]);
    }
    const std::shared_ptr<const Body> built = body.finish(results);
    if (graph_.nodes[out_.anchor].phase == Phase::kBackward) node.repeats = body.forward_nodes();

    std::vector<ValueId> read;
    for (const ChunkBody::Operand& operand : body.operands()) {
      const ValueId value = early_copy(operand.value);
      read.push_back(operand.axis >= 0 && !operand.cropped ? out_.cropped(value, operand.axis)
                                                           : value);
    }
    std::vector<ValueId> made;
    for (std::size_t i = 0; i < results.size(); ++i) {
      const Value& whole = before_.values[results[i]];
      const std::string& dtype = built->graph.values[built->graph.outputs[i].value].dtype;
      made.push_back(
          out_.tensor(dtype, lacks_rows(results[i]) ? out_.cropped_shape(whole) : whole.shape));
    }
    out_.add_loop(node, built, read, made);
    return made;
  }

  [[nodiscard]] bool lacks_rows(ValueId result) const {
    const RowUse& use = region_.uses.at(before_.values[result].producer);
    return region_.rules.crop() && use.result != kSummed && !use.cropped_result;
  }

  void finish_forward(ValueId result, ValueId made) {
    const NodeId n = before_.values[result].producer;
    const Node& node = before_.nodes[n];
    const Expr* reduction =
        node.op == kNllLoss ? std::get_if<Expr>(&node.arguments[3].data) : nullptr;
    if (reduction != nullptr && *reduction == 1) {
      made = out_.like(made, "aten.div.Tensor", {arg::value(made), arg::value(totals_.at(n))});
    } else if (node.op == kMean) {
      const Expr count = product(before_.values[operands(node).front()].shape);
      made = out_.like(made, "aten.div.Scalar", {arg::value(made), {count}});
    }
    out_.become(result, made);
  }

  void finish_backward(const std::vector<ValueId>& made, const std::vector<ValueId>& ports) {
    std::map<ValueId, ValueId> sums;
    for (std::size_t i = 0; i < made.size(); ++i) {
      const ValueId result = region_.backward_results[i];
      sums[result] = lacks_rows(result) ? out_.uncropped(made[i], before_.values[result]) : made[i];
    }
    for (std::size_t i = 0; i < ports.size(); ++i) {
      const ValueId result = region_.pulled[i];
      const ValueId share = out_.cast(ports[i], before_.values[result].dtype);
      const auto [sum, is_first] = sums.emplace(result, share);
      if (is_first) continue;
      sum->second = out_.like(share, "aten.add.Tensor",
                              {arg::value(sum->second), arg::value(share), {Expr(1)}});
    }
    for (const auto& [result, sum] : sums) out_.become(result, sum);
  }

  [[nodiscard]] ValueId early_copy(ValueId value) const {
    const auto found = early_.find(value);
    return found == early_.end() ? value : found->second;
  }

  // Repeats the way from the loss to the region in the forward pass, for a gradient of one.
  void copy_lead() {
    const ValueId tangent = before_.nodes[region_.lead->tangent].results[0];
    const Value& type = before_.values[tangent];
    early_[tangent] = out_.like(tangent, "aten.ones.default",
                                {arg::numbers({}), {type.dtype}, {}, {type.device}, {}});
    for (const NodeId n : region_.lead->nodes) {
      Node node = before_.nodes[n];
      for_each_leaf(node.arguments, [&](Argument& argument) {
        if (auto* value = std::get_if<ValueRef>(&argument.data)) value->id = early_copy(value->id);
      });
      for (ValueId& result : node.results) {
        if (result == kNone) continue;
        Value copy = before_.values[result];
        copy.root = copy.root == result ? kNone : early_copy(copy.root);
        result = early_[result] = editor_.add_value(std::move(copy));
      }
      editor_.add_node(std::move(node), out_.anchor);
    }
  }

  ValueId incoming_scale() {
    const ValueId tangent = before_.nodes[region_.lead->tangent].results[0];
    if (region_.masking_loss == kNone) return tangent;
    // Without a scored row, eager's gradients are zeros even if the caller has divided by zero.
    const NodeId backward = std::exchange(out_.anchor, region_.seed);
    const ValueId any =
        out_.emit("aten.any.default", {arg::value(scored_.at(region_.masking_loss))}, "bool", {});
    const ValueId none = out_.like(any, "aten.logical_not.default", {arg::value(any)});
    out_.anchor = backward;
    return out_.like(tangent, "aten.masked_fill.Scalar",
                     {arg::value(tangent), arg::value(none), {Expr(0)}});
  }

  // Returns a placeholder for each result, and makes outputs of what computes them.
  std::vector<ValueId> add_deferred(ChunkedNode node, ChunkBody& body,
                                    const std::vector<ValueId>& results) {
    const std::shared_ptr<const Body> built = body.finish(results);
    node.rows = before_.values[defined_values(before_.nodes[region_.seed])[0]].shape[0];
    std::vector<ValueId> read;
    for (const ChunkBody::Operand& operand : body.operands()) {
      read.push_back(operand.value);
      const bool is_input =
          std::cmp_less(operand.value, before_.values.size()) && before_.is_input(operand.value);
      if (!is_input && exported_.insert(operand.value).second)
        graph_.outputs.push_back({operand.value});
    }
    std::vector<ValueId> made;
    for (const ValueId result : results) {
      const Value& whole = before_.values[result];
      const bool is_sum = region_.uses.at(before_.values[whole.root].producer).result == kSummed;
      made.push_back(
          out_.placeholder(is_sum ? summing_dtype(whole.dtype) : whole.dtype, whole.shape));
    }
    out_.add_loop(node, built, read, made);
    return made;
  }

  // Makes the output lazy. Returns the gradients that reach `pulled` from the caller.
  std::vector<ValueId> defer() {
    const ValueId output = before_.outputs[region_.lazy_output].value;
    ChunkBody values(before_, region_, out_.symbol(), {});
    const ValueId placeholder = add_deferred(out_.loop(Mode::kValues), values, {output})[0];
    graph_.outputs[region_.lazy_output].value = placeholder;
    exported_.insert(placeholder);
    if (region_.pulled.empty()) return {};

    const Node& tangent = before_.nodes[region_.lazy_tangent];
    ChunkBody pullback(before_, region_, out_.symbol(), {});
    pullback.feed(tangent.results[0], placeholder);
    ChunkedNode node = out_.loop(Mode::kPullback);
    node.partial = !operands(tangent).empty();
    const std::vector<ValueId> ports = add_deferred(node, pullback, region_.pulled);

    // Autograd sums what the caller's ops give a port, so there may be a second copy of each.
    Expr workspace = Expr::symbol(out_.symbol().name) * before_.values[output].shape.back() *
                     (kChunksOfTheCaller * element_bytes("float32"));
    const auto backward = std::ranges::find(before_.nodes, Phase::kBackward, &Node::phase);
    out_.anchor = static_cast<NodeId>(backward - before_.nodes.begin());
    std::vector<ValueId> gradients;
    for (const ValueId port : ports) {
      const Expr index(std::ssize(graph_.outputs));
      graph_.outputs.push_back({port});
      gradients.push_back(out_.like(port, std::string(ops::kTangent), {{index}, {}}));
      workspace = workspace + graph_.values[gradients.back()].bytes;
    }
    graph_.nodes.back().scratch = std::move(workspace);
    out_.anchor = region_.seed;
    return gradients;
  }

  const Graph& before_;
  const ChunkRegion& region_;
  Graph& graph_;
  GraphEditor& editor_;
  ChunkWriter out_;
  std::map<NodeId, ValueId> scored_, totals_;  // By loss.
  std::map<ValueId, ValueId> early_;           // The forward pass's copies of backward values.
  std::set<ValueId> exported_;
};

}  // namespace

void rewrite_region(const Graph& before, const ChunkRegion& region, std::int64_t chunk_rows,
                    bool early, Graph& graph, GraphEditor& editor) {
  Rewrite(before, region, chunk_rows, graph, editor).run(early);
}

}  // namespace lowtide
