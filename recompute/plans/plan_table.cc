#include "recompute/plans/plan_table.h"

#include <algorithm>
#include <array>
#include <functional>
#include <iomanip>
#include <map>
#include <sstream>
#include <utility>

#include "core/schedule/simulate.h"
#include "recompute/select/activations.h"
#include "recompute/select/candidates.h"

namespace lowtide {
namespace {

// By candidate. Where an operation's results are dropped, that is put down to its compromise if the
// narrow tensors are held, and otherwise to its full recomputation.
std::vector<bool> find_applied(const std::vector<Candidate>& candidates,
                               const std::vector<bool>& held) {
  const auto is_held = [&](ValueId storage) -> bool { return held[storage]; };
  std::vector<bool> applied(candidates.size());
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    applied[i] = std::ranges::none_of(candidates[i].dropped, is_held) &&
                 std::ranges::all_of(candidates[i].narrow, is_held);
    if (applied[i] && i > 0 && candidates[i - 1].dropped == candidates[i].dropped) {
      applied[i - 1] = false;
    }
  }
  return applied;
}

std::string with_commas(Bytes bytes) {
  std::string text = std::to_string(bytes);
  const std::ptrdiff_t first_digit = bytes < 0 ? 1 : 0;
  for (std::ptrdiff_t at = std::ssize(text) - 3; at > first_digit; at -= 3) text.insert(at, ",");
  return text;
}

}  // namespace

std::vector<PlanRow> plan_table(const Activations& activations,
                                const std::vector<Candidate>& candidates, const Schedule& schedule,
                                const Bindings& sizes) {
  const Graph& graph = activations.graph;
  const std::string device = planned_device(graph);
  const std::vector<bool> applied = find_applied(candidates, held_storages(activations, schedule));

  struct Cluster {
    PlanRow row;
    std::map<ValueId, int> signs;  // Occurrences may share a storage that they keep.
  };
  std::map<std::string, Cluster> clusters;
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    const Candidate& candidate = candidates[i];
    auto& [row, signs] = clusters[ClusterRequest{candidate.id, candidate.strategy}.text()];
    ++row.frequency;
    row.applied += applied[i] ? 1 : 0;
    for (const ValueId storage : candidate.dropped) signs[storage] = 1;
    for (const ValueId storage : candidate.kept) signs[storage] = -1;
  }

  const Bindings all_sizes = complete_bindings(graph, sizes);
  std::vector<PlanRow> rows;
  for (auto& [config, cluster] : clusters) {
    Expr saved;
    for (const auto& [storage, sign] : cluster.signs) {
      const Value& value = graph.values[storage];
      if (value.device == device) saved = saved + Expr(sign) * value.bytes;
    }
    PlanRow& row = rows.emplace_back(std::move(cluster.row));
    row.config = config;
    row.on = row.applied > 0;
    row.saved_bytes = saved.evaluate_integer(all_sizes);
    row.saved_symbolic = labelled_text(graph, saved);
  }
  std::ranges::stable_sort(rows, std::greater<>(), &PlanRow::saved_bytes);
  return rows;
}

std::vector<PlanRow> plan_table(const Graph& graph, const Schedule& schedule,
                                const Bindings& sizes) {
  const Activations activations(graph);
  return plan_table(activations, find_candidates(activations), schedule, sizes);
}

std::string format_plan_table(const std::vector<PlanRow>& rows) {
  if (rows.empty()) return "No stashed activation can be recomputed.\n";
  // The id comes last, since one may be several lines long.
  using Line = std::array<std::string, 7>;
  constexpr std::array kLeftAligned = {false, true, false, false, false, true};
  std::vector<Line> lines = {
      {"Plan", "State", "Applied", "Freq", "Saving (bytes)", "Symbolic", "Config"}};
  for (const PlanRow& row : rows) {
    lines.push_back({std::to_string(lines.size()), row.on ? "ON" : "OFF",
                     std::to_string(row.applied), std::to_string(row.frequency),
                     with_commas(row.saved_bytes), row.saved_symbolic, row.config});
  }
  std::array<int, kLeftAligned.size()> widths{};
  for (const Line& line : lines) {
    for (std::size_t i = 0; i < widths.size(); ++i) {
      widths[i] = std::max(widths[i], static_cast<int>(line[i].size()));
    }
  }
  std::ostringstream out;
  for (const Line& line : lines) {
    for (std::size_t i = 0; i < widths.size(); ++i) {
      out << (kLeftAligned[i] ? std::left : std::right) << std::setw(widths[i]) << line[i] << "  ";
    }
    out << line.back() << '\n';
  }
  return out.str();
}

}  // namespace lowtide
