#include "core/actions/attention/flash_attention.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "core/actions/attention/attention_kernels.h"
#include "core/ops/op_traits.h"

namespace lowtide {
namespace {

using Mask = AttentionMatch::Mask;

// A kernel's backward is wrong for a row whose scores are all hidden: it rebuilds probabilities
// from a logarithm that the mask has swamped. So the kernel sees such a row with a zero query and
// no mask, which gives eager's even mixture, and what then differs from eager is put right after.
struct KernelMask {
  ValueId bias = kNone;
  ValueId empty_rows = kNone;  // [batch, heads, queries, 1], or 1 for any of these.
};

class Rewriter {
 public:
  explicit Rewriter(Graph& graph) : graph_(graph), build_(graph) {}

  void rewrite(const AttentionMatch& match) {
    match_ = match;
    build_.move_to(match.output);
    const std::vector<ValueId> first = operands(graph_.nodes[match.scores]);
    const std::vector<Expr> scores = build_.type(result_of(match.softmax)).shape;
    batch_ = scores.size() == 4 ? scores[0] : build_.type(first[0]).shape[0];
    heads_ = scores.size() == 4 ? scores[1] : 1;
    call_ = {.kernel = match.kernel,
             .query = readable(with_heads(first[0])),
             .key = readable(build_.transpose(with_heads(first[1]), 2, 3)),
             .value = readable(with_heads(operands(graph_.nodes[match.output])[1])),
             .causal = match.mask == Mask::kCausal,
             .scale = match.scale,
             .formula = match.formula};
    mask_ = match.condition == kNone ? KernelMask{} : kernel_mask(scores);

    const std::vector<ValueId> saved = add_attention(build_, masked_call());
    const bool poisons = mask_.bias != kNone && match.infinite;
    build_.replace_by_view(match.output, poisons
                                             ? build_.masked_fill(saved[0], mask_.empty_rows, NAN)
                                             : build_.copy(saved[0]));
    if (match.of_value != kNone || match.of_probabilities != kNone) rewrite_backward(saved);
  }

  void finish() { build_.finish(); }

 private:
  [[nodiscard]] ValueId result_of(NodeId node) const {
    return defined_values(graph_.nodes[node]).front();
  }

  // An operand of bmm, as it was before matmul joined batch and heads, if need be by a copy.
  ValueId with_heads(ValueId joined) {
    std::vector<Expr> shape = build_.type(joined).shape;
    shape.front() = heads_;
    shape.insert(shape.begin(), batch_);
    const auto source_by = [&](ValueId value, std::string_view op) {
      const NodeId producer = graph_.values[value].producer;
      if (producer == kNone || graph_.nodes[producer].op != op) return kNone;
      const std::vector<ValueId> read = operands(graph_.nodes[producer]);
      return !read.empty() && graph_.values[read[0]].shape == shape ? read[0] : kNone;
    };
    const ValueId copy = source_by(joined, "aten._unsafe_view.default");
    if (copy == kNone) return build_.split_first(joined, batch_, heads_);
    const ValueId original = source_by(copy, "aten.clone.default");
    return original == kNone ? copy : original;
  }

  // CUDA's kernels read 16 bytes at a time. The graph has no offsets, so none may be possible.
  [[nodiscard]] bool is_aligned(ValueId id) const {
    static const std::set<std::string_view> from_the_start{
        "aten.view",    "aten._unsafe_view", "aten.transpose", "aten.t",
        "aten.permute", "aten.unsqueeze",    "aten.squeeze",   "aten.expand"};
    const Value& value = graph_.values[id];
    const auto is_multiple = [&](const Expr& stride) {
      std::set<std::string> names;
      stride.collect_symbols(names);
      // In a product of sizes and a number, that number is the value where each size is 1.
      Bindings ones;
      for (const std::string& name : names) ones.emplace(name, 1);
      const bool is_product = stride.text().find_first_of("+(") == std::string::npos;
      return is_product && stride.evaluate_integer(ones) % 8 == 0;
    };
    if (!std::all_of(value.strides.begin(), value.strides.end() - 1, is_multiple)) return false;
    while (graph_.root(id) != id) {
      const Node& view = graph_.nodes[graph_.values[id].producer];
      if (!from_the_start.contains(without_overload(view.op))) return false;
      id = operands(view).front();
    }
    return !graph_.is_input(id);
  }

  ValueId readable(ValueId id) {
    const std::vector<Expr> strides = build_.type(id).strides;
    const bool fits = strides.back() == 1 && std::ranges::count(strides, Expr(0)) == 0 &&
                      (match_.kernel == AttentionKernel::kCpuFlash || is_aligned(id));
    return fits ? id : build_.copy(id);
  }

  // Layers that share a condition share this.
  KernelMask kernel_mask(const std::vector<Expr>& scores) {
    const std::string dtype = build_.type(call_.query).dtype;
    KernelMask& mask = masks_[{match_.condition, match_.hides, scores.size(), dtype,
                               graph_.nodes[match_.output].provider}];
    if (mask.bias != kNone) return mask;
    ValueId hidden = match_.hides ? match_.condition : build_.logical_not(match_.condition);
    while (build_.type(hidden).shape.size() < scores.size()) hidden = build_.unsqueeze(hidden, 0);
    if (scores.size() == 3) hidden = build_.unsqueeze(hidden, 1);
    const std::vector<Expr> shape = build_.type(hidden).shape;
    mask.empty_rows =
        build_.compute("aten.all.dim", {arg::value(hidden), arg::number(3), arg::flag(true)},
                       "bool", {shape[0], shape[1], shape[2], 1});
    const ValueId zeros = build_.compute(
        "aten.zeros.default",
        {arg::numbers(shape), arg::word(dtype), {}, arg::word(build_.device()), {}}, dtype, shape);
    mask.bias =
        build_.masked_fill(build_.masked_fill(zeros, hidden, -HUGE_VAL), mask.empty_rows, 0);
    return mask;
  }

  // Backward makes its own, so that only the query and the shared mask are kept for it.
  AttentionCall masked_call() {
    AttentionCall call = call_;
    if (mask_.bias == kNone) return call;
    call.query = build_.masked_fill(call.query, mask_.empty_rows, 0);
    call.bias = kernel_bias(
        build_, call.kernel, mask_.bias,
        {batch_, heads_, build_.type(call.query).shape[2], build_.type(call.key).shape[2]});
    return call;
  }

  void rewrite_backward(const std::vector<ValueId>& saved) {
    const bool by_value = match_.of_value != kNone;
    const NodeId anchor = by_value ? match_.of_value : match_.of_probabilities;
    const ValueId incoming = operands(graph_.nodes[anchor])[by_value ? 1 : 0];
    build_.move_to(anchor);
    const bool added = match_.mask == Mask::kAdded;
    const bool filled = match_.mask == Mask::kFilled;
    ValueId gradient = readable(with_heads(incoming));
    if ((added || filled) && match_.infinite) {
      // In eager the row's probabilities are NaN. A fill stops that short of queries and keys.
      gradient = build_.masked_fill(gradient, mask_.empty_rows, added ? NAN : 0);
    }
    const auto [query, key, value] = add_attention_backward(build_, masked_call(), saved, gradient);

    if (match_.of_query != kNone) {
      build_.replace_by_view(match_.of_query, filled
                                                  ? build_.masked_fill(query, mask_.empty_rows, 0)
                                                  : build_.copy(query));
    }
    if (match_.of_key != kNone) {
      const ValueId turned = build_.copy(build_.transpose(key, 2, 3));
      build_.replace_by_view(
          match_.of_key, added && !match_.infinite ? with_empty_rows(turned, incoming) : turned);
    }
    if (by_value && filled && match_.infinite) {
      std::vector<Expr> shape = build_.type(mask_.empty_rows).shape;
      shape[2] = 1;
      const ValueId any = build_.compute(
          "aten.any.dim", {arg::value(mask_.empty_rows), arg::number(2), arg::flag(true)}, "bool",
          shape);
      build_.replace_by_view(match_.of_value, build_.masked_fill(value, any, NAN));
    } else if (by_value) {
      build_.replace_by_view(match_.of_value, build_.copy(value));
    }
  }

  // Adds to the keys' transposed gradient what the zeroed queries Q would have given. Their
  // probabilities are all 1 / keys, so that is scale / keys * Q' dO (V - mean V)'.
  ValueId with_empty_rows(ValueId turned, ValueId incoming) {
    const auto joined = [&](ValueId id) {
      const std::vector<Expr> shape = build_.type(id).shape;
      return build_.reshape(id, {batch_ * heads_, shape[2], shape[3]});
    };
    const ValueId queries =
        joined(build_.masked_fill(call_.query, build_.logical_not(mask_.empty_rows), 0));
    const ValueId values = joined(build_.copy(call_.value));
    const Value type = build_.type(values);
    const auto& [count, keys, width] = std::tie(type.shape[0], type.shape[1], type.shape[2]);
    const ValueId mean = build_.compute(
        "aten.mean.dim", {arg::value(values), arg::numbers({1}), arg::flag(true), {}}, type.dtype,
        {count, 1, width});
    const ValueId centred =
        build_.compute("aten.sub.Tensor", {arg::value(values), arg::value(mean), arg::number(1)},
                       type.dtype, type.shape);
    const Expr query_width = build_.type(queries).shape[2];
    const ValueId mixed = build_.compute(
        "aten.bmm.default", {arg::value(build_.transpose(queries, 1, 2)), arg::value(incoming)},
        type.dtype, {count, query_width, width});
    return build_.compute(
        "aten.baddbmm.default",
        {arg::value(joined(turned)), arg::value(mixed), arg::value(build_.transpose(centred, 1, 2)),
         arg::number(1), arg::number(Expr::call("div", {Expr::real(match_.scale), keys}))},
        type.dtype, {count, query_width, keys});
  }

  Graph& graph_;
  NodeBuilder build_;
  std::map<std::tuple<ValueId, bool, std::size_t, std::string, std::string>, KernelMask> masks_;
  // Of the match in hand.
  AttentionMatch match_;
  Expr batch_, heads_;
  AttentionCall call_;
  KernelMask mask_;
};

}  // namespace

void flash_attention(Graph& graph, std::span<const Record> records,
                     std::vector<SkippedRecord>& skipped) {
  const NodeIndex index(graph);
  std::unordered_map<std::string, ValueId> values;
  for (ValueId v = 0; std::cmp_less(v, graph.values.size()); ++v) {
    values.emplace(graph.values[v].name, v);
  }
  std::set<NodeId> taken;  // Their results are written to, or have been replaced.
  for (const Node& node : graph.nodes) {
    for (const Write& write : node.writes) {
      taken.insert(graph.values[graph.root(write.target)].producer);
    }
  }
  Rewriter rewriter(graph);
  for (const Record& record : records) {
    const std::vector<NodeId> nodes = index.find(record, skipped);
    if (nodes.size() != record.nodes.size()) continue;
    const std::optional<AttentionMatch> match = from_record(record, nodes, values);
    const auto is_free = [&](NodeId n) { return n == kNone || taken.insert(n).second; };
    if (!match || !is_well_typed(graph, *match) ||
        !std::ranges::all_of(
            std::array{match->output, match->of_query, match->of_key, match->of_value}, is_free)) {
      skipped.push_back({record, "its nodes are not attention that the kernel can take"});
      continue;
    }
    rewriter.rewrite(*match);
  }
  rewriter.finish();
}

}  // namespace lowtide
