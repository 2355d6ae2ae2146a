#include "recompute/step/usage_history.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace lowtide {
namespace {

// A cross-entropy makes a log-softmax, its gradient, and the gradient of the scores.
constexpr double kUsualCopies = 3;
// Of 16-bit scores it makes those in float32, and the last once more in their own type.
constexpr double kUsualCopiesOf16Bits = 7;
// What a caller takes beyond this has another cause than the outputs.
constexpr double kMostCopies = 8;
constexpr std::size_t kRememberedSteps = 32;
// The caller's bytes are ignored below this fraction of the peak, or those of a few scalars.
constexpr Bytes kIgnoredFraction = 500;
constexpr Bytes kIgnoredBytes = 4096;

// Up to the next of 32 sizes in each doubling, so that like steps share a plan.
Bytes coarse(Bytes bytes, Bytes peak) {
  if (bytes <= std::max(peak / kIgnoredFraction, kIgnoredBytes)) return 0;
  const auto unit = static_cast<Bytes>(std::bit_floor(static_cast<std::uint64_t>(bytes)) / 32);
  return (bytes + unit - 1) / unit * unit;
}

}  // namespace

Usage first_usage(const Graph& graph) {
  Usage usage = default_usage(graph);
  const auto is_scalar = [&](const Output& output) {
    return output.updates == kNone && graph.values[output.value].shape.empty();
  };
  if (std::ranges::count(usage.seeded, true) == 0) {  // No backward will tell more.
    for (std::size_t k = 0; k < usage.held.size(); ++k)
      usage.held[k] = graph.outputs[k].updates == kNone;
    if (std::ranges::any_of(graph.outputs, is_scalar)) return usage;
  }
  const Bytes copied = copied_bytes(graph, storage_bytes(graph, complete_bindings(graph)), usage);
  const bool has_16_bits = std::ranges::any_of(graph.outputs, [&](const Output& output) {
    return !is_scalar(output) && element_bytes(graph.values[output.value].dtype) == 2;
  });
  if (copied > 0) usage.copies = has_16_bits ? kUsualCopiesOf16Bits : kUsualCopies;
  return usage;
}

bool UsageHistory::note_caller(const PlannedCall& call, const Bindings& sizes,
                               CallerMemory measured) {
  const Graph& graph = call.graph();
  const Variant& variant = *call.variant;
  const std::vector<Bytes> bytes = storage_bytes(graph, sizes);
  Usage seen = variant.usage_for(usage_);
  const Bytes outputs = copied_bytes(graph, bytes, seen);
  const Bytes built = variant.built_bytes(sizes, usage_, built_);
  Bytes tangents = 0;
  for (const Node& node : graph.nodes) {
    if (node.op == ops::kTangent && seen.seeded[index_argument(node)])
      tangents += bytes[node.results.front()];
  }

  Bytes rest = measured.peak - built;
  CallerSample sample{.beside = coarse(measured.left - tangents - built, call.peak)};
  const bool has_lazy = std::ranges::any_of(
      variant.lazy, [&](const auto& spec) { return usage_.seeded[spec.output]; });
  if (!has_lazy) {
    constexpr double kSteps = 16;
    const double ratio =
        static_cast<double>(coarse(rest, call.peak) > 0 ? rest - kIgnoredBytes : 0) /
        static_cast<double>(std::max<Bytes>(outputs, 1));
    sample.copies = outputs > 0 ? std::min(std::ceil(ratio * kSteps) / kSteps, kMostCopies) : 0;
    rest -= static_cast<Bytes>(*sample.copies * static_cast<double>(outputs));
  }
  sample.between = coarse(rest, call.peak);
  callers_.push_back(sample);
  if (callers_.size() > kRememberedSteps) callers_.pop_front();

  const Usage expected = usage_;
  usage_.between = std::ranges::max(callers_, {}, &CallerSample::between).between;
  usage_.beside = std::ranges::max(callers_, {}, &CallerSample::beside).beside;
  const std::optional<double> copies = std::ranges::max(callers_, {}, &CallerSample::copies).copies;
  usage_.copies = copies.value_or(std::max(usage_.copies, kUsualCopies));
  return usage_.between > expected.between || usage_.beside > expected.beside ||
         usage_.copies > expected.copies;
}

Request UsageHistory::request(Bindings sizes, bool accumulating) const {
  Request request{std::move(sizes), usage_, built_};
  request.sizes.insert(largest_.begin(), largest_.end());
  request.usage.accumulating = accumulating;
  return request;
}

void UsageHistory::note_sizes(const Graph& graph, const Bindings& actual) {
  for (const Symbol& symbol : graph.symbols) {
    if (!symbol.data_dependent || symbol.upper_bound) continue;
    const Number seen = actual.at(symbol.name);
    Number& largest = largest_.try_emplace(symbol.name, seen).first->second;
    largest = std::max(largest, seen);
  }
}

bool UsageHistory::note_backward(const Variant& variant, ObservedUsage observed) {
  const Usage expected = usage_;
  usage_.seeded = variant.for_caller(std::move(observed.seeded), true);
  usage_.held = variant.for_caller(std::move(observed.held), false);
  bool is_unexpected = usage_ != expected;
  for (const auto& [output, is_built] : observed.built) {
    is_unexpected = is_unexpected || (is_built && !built_[output]);
    built_[output] = is_built;
  }
  has_seen_backward_ = true;
  return is_unexpected;
}

}  // namespace lowtide
