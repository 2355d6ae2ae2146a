#include "flash_attn/attention_patterns.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "core/actions/attention/causal_flag.h"
#include "core/actions/node_builder.h"
#include "core/ir/dataflow.h"
#include "core/ops/op_traits.h"
#include "flash_attn/mask_analysis.h"

namespace lowtide {
namespace {

using Mask = AttentionMatch::Mask;

// A score that is masked with this or less has a probability of zero. It is float16's lowest.
constexpr double kHiding = -65504;
// Added to a score, this or less leaves nothing of it.
constexpr double kSwamping = -1e30;
// Batch and heads are dimensions of a CUDA grid.
constexpr double kMaxGrid = 65535;

bool is_causal(const std::optional<Triangle>& addend) {
  return addend && addend->lower == 0 && addend->upper <= kHiding;
}

// Follows the scores from one softmax in both directions, and then their gradients.
class Matcher {
 public:
  Matcher(const Graph& graph, const Dataflow& flow, NodeId softmax)
      : graph_(graph), flow_(flow), match_{.softmax = softmax}, inside_{softmax} {}

  std::optional<AttentionMatch> run() {
    const Node& softmax = graph_.nodes[match_.softmax];
    const std::vector<Expr>& shape = graph_.values[result(match_.softmax)].shape;
    const double dimension = as_constant(graph_, softmax.arguments.at(1)).value_or(0);
    if (shape.size() < 3 || (dimension != -1 && dimension != as_double(std::ssize(shape) - 1))) {
      return std::nullopt;
    }
    shape_ = shape;
    const bool found = find_scores() && find_output() && find_backward() && is_closed();
    return found ? std::optional(match_) : std::nullopt;
  }

 private:
  [[nodiscard]] ValueId result(NodeId n) const { return defined_values(graph_.nodes[n]).front(); }
  [[nodiscard]] std::string_view op(NodeId n) const { return without_overload(graph_.nodes[n].op); }

  // The node that made the argument, if that is all of a tensor of scores, in its order.
  [[nodiscard]] NodeId source(NodeId n, std::size_t at) const {
    const std::vector<Argument>& arguments = graph_.nodes[n].arguments;
    const auto* id = at < arguments.size() ? std::get_if<ValueRef>(&arguments[at].data) : nullptr;
    if (id == nullptr) return kNone;
    const auto is_scores = [&](const Value& value) {
      return value.shape.size() >= 3 && is_contiguous(value) &&
             value.dtype.find("float") != std::string::npos &&
             std::equal(shape_.end() - 2, shape_.end(), value.shape.end() - 2) &&
             product(value.shape) == product(shape_);
    };
    const Value& value = graph_.values[id->id];
    const Value& root = graph_.values[value.root];
    return is_scores(value) && is_scores(root) && value.dtype == root.dtype ? root.producer : kNone;
  }

  bool find_scores() {
    bool is_scaled = false;  // On the way back, so a mask that comes now would be scaled too.
    bool is_narrowed = false;
    for (NodeId n = source(match_.softmax, 0); n != kNone;) {
      inside_.insert(n);
      const Node& node = graph_.nodes[n];
      std::string_view name = op(n);
      if (name.ends_with('_')) name.remove_suffix(1);
      if (name == "aten.bmm") {
        match_.scores = n;
        return true;
      }
      std::size_t at = 0;
      if (name == "aten.mul" || node.op == "aten.div.Tensor" || node.op == "aten.div_.Tensor") {
        const auto* factor = std::get_if<Expr>(&node.arguments.at(1).data);
        const auto known =
            factor == nullptr ? std::nullopt : as_constant(graph_, node.arguments[1]);
        if (!known) return false;
        match_.scale *= name == "aten.mul" ? *known : 1 / *known;
        is_scaled = true;
      } else if (name == "aten._to_copy") {
        is_narrowed = is_narrowed || graph_.values[result(n)].dtype != "float32";
      } else {
        const Value& masked =
            graph_.values[node.writes.empty() ? result(n) : node.writes[0].target];
        const bool may_mask =
            !is_scaled && !is_narrowed && match_.mask == Mask::kNone && masked.shape == shape_;
        lowest_ = lowest_finite(masked.dtype);
        if (!may_mask || !read_mask(n, name, at)) return false;
      }
      n = source(n, at);
    }
    return false;
  }

  // Sets `at` to the position of the scores among the node's arguments.
  bool read_mask(NodeId n, std::string_view name, std::size_t& at) {
    const std::vector<Argument>& arguments = graph_.nodes[n].arguments;
    if (arguments.size() != 3) return false;
    if (name == "aten.add") {
      const auto* addend = std::get_if<ValueRef>(&arguments[1].data);
      return addend != nullptr && as_constant(graph_, arguments[2]) == 1 && read_addend(addend->id);
    }
    const auto choice = read_choice(n);
    if (!choice || choice->fill > kHiding) return false;
    at = choice->kept;
    match_.formula = {AttentionFormula::Hiding::kFill, choice->fill};
    const std::optional<Triangle> triangle = as_triangle(graph_, choice->condition);
    if (triangle && (triangle->upper != 0) == choice->hides && triangle->lower != triangle->upper) {
      match_.mask = Mask::kCausal;
      return true;
    }
    return take_condition(Mask::kFilled, *choice);
  }

  bool read_addend(ValueId addend) {
    if (const auto triangle = as_triangle(graph_, addend); triangle && is_causal(triangle)) {
      match_.mask = Mask::kCausal;
      match_.formula = {AttentionFormula::Hiding::kAdd, triangle->upper};
      return true;
    }
    if (graph_.is_input(addend) || graph_.root(addend) != addend) return false;
    const NodeId n = graph_.values[addend].producer;
    const auto choice = read_choice(n);
    const std::vector<Write>& writes = graph_.nodes[n].writes;
    lowest_ = std::max(lowest_, lowest_finite(graph_.values[addend].dtype));
    if (!choice || choice->fill > kSwamping ||
        (!writes.empty() && graph_.root(writes[0].target) != writes[0].target) ||
        as_constant(graph_, graph_.nodes[n].arguments[choice->kept]) != 0 ||
        graph_.nodes[n].provider != graph_.nodes[match_.softmax].provider) {
      return false;
    }
    match_.formula = {AttentionFormula::Hiding::kAdd, choice->fill};
    return take_condition(Mask::kAdded, *choice);
  }

  // A node that puts a number in the place of some elements of its argument `kept`.
  struct Choice {
    ValueId condition;
    bool hides;
    double fill;
    std::size_t kept;
  };

  [[nodiscard]] std::optional<Choice> read_choice(NodeId n) const {
    const Node& node = graph_.nodes[n];
    const bool is_where = op(n) == "aten.where";
    if ((!is_where && op(n) != "aten.masked_fill" && op(n) != "aten.masked_fill_") ||
        node.arguments.size() != 3) {
      return std::nullopt;
    }
    const auto* condition = std::get_if<ValueRef>(&node.arguments[is_where ? 0 : 1].data);
    if (condition == nullptr) return std::nullopt;
    if (const double fill = as_constant(graph_, node.arguments[2]).value_or(0); fill < 0) {
      return Choice{condition->id, !is_where, fill, is_where ? 1U : 0U};
    }
    const double fill = is_where ? as_constant(graph_, node.arguments[1]).value_or(0) : 0;
    return fill < 0 ? std::optional(Choice{condition->id, true, fill, 2}) : std::nullopt;
  }

  // False if a finite fill becomes infinite on the way.
  bool take_condition(Mask mask, const Choice& choice) {
    match_.mask = mask;
    match_.condition = choice.condition;
    match_.hides = choice.hides;
    match_.infinite = std::isinf(choice.fill);
    return match_.infinite || choice.fill >= lowest_;
  }

  bool find_output() {
    for (NodeId n = match_.softmax;;) {
      const std::vector<NodeId>& readers = flow_.readers[result(n)];
      if (readers.empty() || source(readers.front(), 0) != n) return false;
      if (op(readers.front()) == "aten.bmm") {
        match_.output = readers.front();
        probabilities_ = result(n);
        return graph_.root(operands(graph_.nodes[match_.output]).back()) != probabilities_;
      }
      n = readers.front();
      if (op(n) != "aten._to_copy" && op(n) != "aten.clone") return false;
      inside_.insert(n);
    }
  }

  // Each node here is autograd's derivative of a forward one, so its place says what it computes.
  bool find_backward() {
    for (const NodeId n : flow_.readers[probabilities_]) {
      if (graph_.nodes[n].phase == Phase::kBackward && op(n) == "aten.bmm") match_.of_value = n;
    }
    const std::vector<NodeId>& readers = flow_.readers[result(match_.softmax)];
    const auto turn =
        std::ranges::find(readers, "aten._softmax_backward_data", [&](NodeId n) { return op(n); });
    if (turn == readers.end()) return true;
    for (NodeId n = *turn; match_.of_probabilities == kNone; n = source(n, 0)) {
      if (n == kNone || (n != *turn && op(n) != "aten.bmm" && op(n) != "aten._to_copy")) {
        return false;
      }
      inside_.insert(n);
      if (op(n) == "aten.bmm") match_.of_probabilities = n;
    }
    static const std::set<std::string_view> steps{"aten.mul", "aten.div", "aten._to_copy",
                                                  "aten.masked_fill", "aten.where"};
    NodeId last = *turn;
    while (flow_.readers[result(last)].size() == 1 &&
           steps.contains(op(flow_.readers[result(last)].front()))) {
      last = flow_.readers[result(last)].front();
      inside_.insert(last);
    }
    for (const NodeId n : flow_.readers[result(last)]) {
      if (op(n) != "aten.bmm") return false;
      (source(n, 0) == last ? match_.of_query : match_.of_key) = n;
    }
    return true;
  }

  // Nothing else sees the scores or adds to their gradients, and one provider has it all.
  [[nodiscard]] bool is_closed() const {
    std::set<NodeId> ends{match_.output, match_.of_query, match_.of_key, match_.of_value};
    ends.erase(kNone);
    std::set<NodeId> all = inside_;
    all.insert(ends.begin(), ends.end());
    std::set<int> calls;
    for (const NodeId n : all) {  // Forward nodes come first.
      const Node& node = graph_.nodes[n];
      if (node.phase == Phase::kForward) calls.insert(node.call);
      const ValueId made = result(n);
      const auto is_foreign = [&](NodeId reader) {
        if (!ends.contains(n)) return !all.contains(reader);
        return std::ranges::any_of(graph_.nodes[reader].writes, [&](const Write& write) {
          return graph_.root(write.target) == made;
        });
      };
      if (!calls.contains(node.call) || node.provider != graph_.nodes[match_.softmax].provider ||
          (!ends.contains(n) && flow_.returned[made]) ||
          std::ranges::any_of(flow_.readers[made], is_foreign)) {
        return false;
      }
    }
    const auto is_of = [&](NodeId gradient, NodeId forward) {
      return gradient == kNone || graph_.nodes[gradient].call == graph_.nodes[forward].call;
    };
    return is_of(match_.of_query, match_.scores) && is_of(match_.of_key, match_.scores) &&
           is_of(match_.of_value, match_.output) && is_of(match_.of_probabilities, match_.output);
  }

  const Graph& graph_;
  const Dataflow& flow_;
  AttentionMatch match_;
  std::vector<Expr> shape_;
  double lowest_ = 0;  // Of the dtypes that the fill passes through.
  ValueId probabilities_ = kNone;
  std::set<NodeId> inside_;  // The nodes whose results have the size of the scores.
};

// The kernels take no empty tensor, and a size that depends on data may be zero.
bool has_safe_sizes(const Graph& graph, const AttentionMatch& match) {
  std::set<std::string> names = used_symbols(graph, graph.nodes[match.scores]);
  names.merge(used_symbols(graph, graph.nodes[match.output]));
  const Bindings sizes = complete_bindings(graph);
  const auto count = [&](const Expr& size) { return as_double(size.evaluate(sizes)); };
  const Value& output = graph.values[graph.nodes[match.output].results.front()];
  const Value& key = graph.values[operands(graph.nodes[match.scores]).back()];
  return count(product(output.shape)) > 0 && count(product(key.shape)) > 0 &&
         (output.device == "cpu" || count(output.shape.front()) <= kMaxGrid) &&
         std::ranges::none_of(graph.symbols, [&](const Symbol& symbol) {
           return symbol.data_dependent && names.contains(symbol.name);
         });
}

}  // namespace

std::vector<Record> find_attention(const Graph& graph, const KernelProbe& probe) {
  std::optional<Dataflow> flow;
  std::vector<Record> records;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    const Node& node = graph.nodes[n];
    if (node.op != "aten._softmax.default" || node.phase != Phase::kForward) continue;
    if (!flow) flow.emplace(graph);
    std::optional<AttentionMatch> match = Matcher(graph, *flow, n).run();
    if (!match) continue;
    using enum AttentionKernel;
    for (const AttentionKernel kernel : {kCpuFlash, kCudaFlash, kCudaEfficient}) {
      match->kernel = kernel;
      if (!is_well_typed(graph, *match) || !has_safe_sizes(graph, *match)) continue;
      const Value& query = graph.values[operands(graph.nodes[match->scores]).front()];
      if (probe ? !probe(kernel, query) : kernel != kCpuFlash) continue;
      records.push_back(to_record(graph, *match));
      break;
    }
  }
  return records;
}

std::vector<Record> find_causal_masks(const Graph& graph) {
  std::vector<Record> records;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    // Each kernel computes the same by itself, so forward and backward need not change together.
    const ValueId mask = replaceable_mask(graph, n);
    if (mask == kNone || !is_causal(as_triangle(graph, mask))) continue;
    if (std::string name = node_name(graph, n); !name.empty()) {
      records.push_back({std::string(kCausalFlagAction), {std::move(name)}});
    }
  }
  return records;
}

}  // namespace lowtide
