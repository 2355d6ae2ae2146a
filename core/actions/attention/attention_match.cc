#include "core/actions/attention/attention_match.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <utility>

#include "core/actions/node_builder.h"

namespace lowtide {
namespace {

using Mask = AttentionMatch::Mask;

constexpr std::array<std::string_view, 3> kKernels{"cpu_flash", "cuda_flash", "cuda_efficient"};
constexpr std::array<std::string_view, 4> kMasks{"none", "causal", "added", "filled"};
// The parameter "nodes" has one of these letters for each of the record's nodes.
constexpr std::array<std::pair<char, NodeId AttentionMatch::*>, 7> kRoles{{
    {'S', &AttentionMatch::scores},
    {'P', &AttentionMatch::softmax},
    {'O', &AttentionMatch::output},
    {'p', &AttentionMatch::of_probabilities},
    {'q', &AttentionMatch::of_query},
    {'k', &AttentionMatch::of_key},
    {'v', &AttentionMatch::of_value},
}};

// It multiplies [batch, rows, inner] by [batch, inner, columns], all of the type of `like`.
bool is_product(const Graph& graph, NodeId n, Phase phase, const Value& like, const Expr& rows,
                const Expr& inner, const Expr& columns) {
  const Node& node = graph.nodes[n];
  std::vector<ValueId> values = operands(node);
  std::ranges::copy(defined_values(node), std::back_inserter(values));
  if (node.op != "aten.bmm.default" || node.phase != phase || values.size() != 3 ||
      node.results.size() != 1 || graph.is_view(n)) {
    return false;
  }
  const auto has = [&](int at, const Expr& first, const Expr& second) {
    const Value& value = graph.values[values[at]];
    return value.dtype == like.dtype && value.device == like.device &&
           value.shape == std::vector{like.shape.front(), first, second};
  };
  return has(0, rows, inner) && has(1, inner, columns) && has(2, rows, columns) &&
         is_contiguous(graph.values[values[2]]);
}

bool broadcasts_to(const std::vector<Expr>& shape, const std::vector<Expr>& whole) {
  return !shape.empty() && shape.size() <= whole.size() && shape.back() == whole.back() &&
         std::equal(shape.rbegin(), shape.rend(), whole.rbegin(),
                    [](const Expr& size, const Expr& full) { return size == 1 || size == full; });
}

bool kernel_takes(const AttentionMatch& match, const Value& query, const Value& value) {
  const bool is_half = query.dtype == "bfloat16" || query.dtype == "float16";
  const bool is_even = query.shape[2] == value.shape[2];
  if (match.kernel == AttentionKernel::kCpuFlash) {
    return query.device == "cpu" && is_even &&
           (is_half || query.dtype == "float32" || query.dtype == "float64");
  }
  // Wider heads have no backward kernel on some GPUs.
  const auto is_supported = [](const Expr& width) {
    const std::int64_t known = width.as_integer().value_or(0);
    return known > 0 && known % 8 == 0 && known <= 128;
  };
  if (!query.device.starts_with("cuda") || !is_supported(query.shape[2]) ||
      !is_supported(value.shape[2])) {
    return false;
  }
  if (match.kernel == AttentionKernel::kCudaEfficient) return is_half || query.dtype == "float32";
  return is_half && is_even && match.mask <= Mask::kCausal;
}

}  // namespace

Record to_record(const Graph& graph, const AttentionMatch& match) {
  Record record{std::string(kFlashAttentionAction)};
  for (const auto& [letter, role] : kRoles) {
    if (match.*role == kNone) continue;
    record.nodes.push_back(node_name(graph, match.*role));
    record.parameters["nodes"] += letter;
  }
  record.parameters["kernel"] = kKernels[static_cast<int>(match.kernel)];
  record.parameters["scale"] = real_text(match.scale);
  record.parameters["mask"] = kMasks[static_cast<int>(match.mask)];
  record.parameters["formula"] = match.formula.text();
  if (match.condition != kNone) {
    record.parameters[match.hides ? "hidden" : "visible"] = graph.values[match.condition].name;
    record.parameters["fill"] = match.infinite ? "infinite" : "finite";
  }
  return record;
}

std::optional<AttentionMatch> from_record(const Record& record, const std::vector<NodeId>& nodes,
                                          const std::unordered_map<std::string, ValueId>& values) {
  std::map<std::string, std::string> given = record.parameters;
  AttentionMatch match{.hides = given.contains("hidden"), .infinite = given["fill"] == "infinite"};
  if (given["nodes"].size() != nodes.size() || !given["nodes"].starts_with("SPO")) {
    return std::nullopt;
  }
  for (const auto& [letter, role] : kRoles) {
    if (const auto at = given["nodes"].find(letter); at != std::string::npos) {
      match.*role = nodes[at];
    }
  }
  const auto* kernel = std::ranges::find(kKernels, given["kernel"]);
  const auto* mask = std::ranges::find(kMasks, given["mask"]);
  const std::string& scale = given["scale"];
  if (kernel == kKernels.end() || mask == kMasks.end() ||
      std::from_chars(scale.data(), scale.data() + scale.size(), match.scale).ec != std::errc()) {
    return std::nullopt;
  }
  match.kernel = static_cast<AttentionKernel>(kernel - kKernels.begin());
  match.mask = static_cast<Mask>(mask - kMasks.begin());
  using enum AttentionFormula::Hiding;
  const AttentionFormula implied{match.mask == Mask::kAdded ? kAdd : kFill};  // It may be left out.
  match.formula = AttentionFormula::parse(given["formula"]).value_or(implied);
  if (match.mask == Mask::kNone) match.formula = {};
  if (match.mask <= Mask::kCausal) return match;
  const auto condition = values.find(given[match.hides ? "hidden" : "visible"]);
  if (condition == values.end()) return std::nullopt;
  match.condition = condition->second;
  return match;
}

bool is_well_typed(const Graph& graph, const AttentionMatch& match) {
  const std::vector<ValueId> first = operands(graph.nodes[match.scores]);
  const std::vector<ValueId> second = operands(graph.nodes[match.output]);
  const std::vector<ValueId> mixed = defined_values(graph.nodes[match.softmax]);
  if (first.size() != 2 || second.size() != 2 || mixed.size() != 1) return false;
  const Value& query = graph.values[first[0]];
  const Value& value = graph.values[second[1]];
  const std::vector<Expr>& scores = graph.values[mixed[0]].shape;
  if (query.shape.size() != 3 || value.shape.size() != 3 || scores.size() < 3) return false;
  const Expr& queries = query.shape[1];
  const Expr& keys = value.shape[1];
  const Expr& width = query.shape[2];
  const Expr& value_width = value.shape[2];
  const auto is_gradient = [&](NodeId n, const Expr& rows, const Expr& inner, const Expr& columns) {
    return n == kNone || is_product(graph, n, Phase::kBackward, query, rows, inner, columns);
  };
  const bool has_products =
      is_product(graph, match.scores, Phase::kForward, query, queries, width, keys) &&
      is_product(graph, match.output, Phase::kForward, query, queries, keys, value_width) &&
      is_gradient(match.of_probabilities, queries, value_width, keys) &&
      is_gradient(match.of_query, queries, keys, width) &&
      is_gradient(match.of_key, width, queries, keys) &&
      is_gradient(match.of_value, keys, queries, value_width) &&
      (match.of_probabilities != kNone || (match.of_query == kNone && match.of_key == kNone));
  if (!has_products || scores.back() != keys || scores[scores.size() - 2] != queries ||
      product(std::span(scores).first(scores.size() - 2)) != query.shape[0] ||
      !std::isfinite(match.scale) || match.scale <= 0 || !kernel_takes(match, query, value)) {
    return false;
  }
  if (match.mask <= Mask::kCausal) return match.mask == Mask::kNone || queries == keys;
  const Value& condition = graph.values[match.condition];
  return condition.dtype == "bool" && condition.device == query.device && scores.size() <= 4 &&
         broadcasts_to(condition.shape, scores);
}

}  // namespace lowtide
