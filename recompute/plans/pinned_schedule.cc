#include "recompute/plans/pinned_schedule.h"

#include <algorithm>
#include <cstdint>
#include <iomanip>
#include <span>
#include <string_view>
#include <vector>

namespace lowtide {
namespace {

// A short text of ranges could otherwise ask for any amount of memory.
constexpr std::int64_t kMaxRuns = std::int64_t{1} << 26;

// FNV-1a.
class Hash {
 public:
  void add(std::string_view text) {
    add(std::ssize(text));
    for (const unsigned char byte : text) add_byte(byte);
  }
  void add(std::int64_t number) {
    for (int shift = 0; shift < 64; shift += 8)
      add_byte(static_cast<std::uint8_t>(number >> shift));
  }
  [[nodiscard]] std::string text() const {
    return concat(std::hex, std::setfill('0'), std::setw(16), state_);
  }

 private:
  void add_byte(std::uint8_t byte) { state_ = (state_ ^ byte) * 0x100000001b3U; }

  std::uint64_t state_ = 0xcbf29ce484222325U;
};

// By node: its place in the captured schedule. Unlike a NodeId, that does not count views.
std::vector<std::int64_t> places(const Activations& activations) {
  std::vector<std::int64_t> place_of(activations.graph.nodes.size(), kNone);
  std::int64_t place = 0;
  for (const NodeId n : activations.captured.runs) place_of[n] = place++;
  return place_of;
}

std::vector<RunRange> to_ranges(std::span<const NodeId> runs,
                                const std::vector<std::int64_t>& place_of) {
  std::vector<RunRange> ranges;
  for (const NodeId n : runs) {
    if (ranges.empty() || ranges.back().last + 1 != place_of[n]) ranges.push_back({place_of[n]});
    ranges.back().last = place_of[n];
  }
  return ranges;
}

void append_ranges(const std::vector<RunRange>& ranges, const std::vector<NodeId>& nodes,
                   std::vector<NodeId>& runs) {
  for (const auto& [first, last] : ranges) {
    if (first < 0 || first > last || last >= std::ssize(nodes)) {
      throw GraphError(concat("it names node ", last, ", but the graph has ", nodes.size()));
    }
    if (std::ssize(runs) + last - first >= kMaxRuns) {
      throw GraphError(concat("it has more than ", kMaxRuns, " runs"));
    }
    runs.insert(runs.end(), nodes.begin() + first, nodes.begin() + last + 1);
  }
}

std::vector<PinnedTransfer> pin_transfers(const Activations& activations, const Schedule& schedule,
                                          const std::vector<std::int64_t>& place_of) {
  std::vector<PinnedTransfer> pinned;
  for (const auto& [storage, store, release, fetch] : schedule.transfers) {
    const NodeId n = activations.producer(storage);
    const std::vector<ValueId>& results = activations.flow.writes[n];
    pinned.push_back({place_of[n], std::ranges::find(results, storage) - results.begin(),
                      static_cast<std::int64_t>(store), static_cast<std::int64_t>(release),
                      static_cast<std::int64_t>(fetch)});
  }
  return pinned;
}

Transfer unpin_transfer(const Activations& activations, const PinnedTransfer& pinned) {
  const std::vector<NodeId>& nodes = activations.captured.runs;
  if (pinned.node >= std::ssize(nodes) ||
      pinned.result >= std::ssize(activations.flow.writes[nodes[pinned.node]])) {
    throw GraphError(concat("it offloads result ", pinned.result, " of node ", pinned.node,
                            ", which does not exist"));
  }
  return {activations.flow.writes[nodes[pinned.node]][pinned.result],
          static_cast<std::size_t>(pinned.store), static_cast<std::size_t>(pinned.release),
          static_cast<std::size_t>(pinned.fetch)};
}

}  // namespace

std::string fingerprint(const Activations& activations) {
  const Dataflow& flow = activations.flow;
  const std::vector<std::int64_t> place_of = places(activations);
  std::vector<std::int64_t> number_of(activations.graph.values.size(), kNone);  // Inputs are alike.
  std::int64_t storages = 0;
  Hash hash;
  hash.add(static_cast<std::int64_t>(activations.captured.backward_begin));
  for (const NodeId n : activations.captured.runs) {
    const Node& node = activations.graph.nodes[n];
    hash.add(node.op);
    for (const bool flag : {node.random, node.effect, bool{flow.repeatable[n]}}) hash.add(flag);
    hash.add(std::ssize(flow.reads[n]));
    for (const ValueId storage : flow.reads[n]) hash.add(number_of[storage]);
    hash.add(std::ssize(flow.after[n]));
    for (const NodeId binder : flow.after[n]) hash.add(place_of[binder]);
    hash.add(std::ssize(flow.writes[n]));
    for (const ValueId storage : flow.writes[n]) number_of[storage] = storages++;
  }
  return hash.text();
}

PinnedSchedule pin(const Activations& activations, const Schedule& schedule) {
  const std::vector<std::int64_t> place_of = places(activations);
  const std::span runs(schedule.runs);
  return {.fingerprint = fingerprint(activations),
          .forward = to_ranges(runs.first(schedule.backward_begin), place_of),
          .backward = to_ranges(runs.subspan(schedule.backward_begin), place_of),
          .offload = pin_transfers(activations, schedule, place_of)};
}

Schedule unpin(const Activations& activations, const Plan& plan) {
  try {
    Schedule schedule;
    append_ranges(plan.schedule->forward, activations.captured.runs, schedule.runs);
    schedule.backward_begin = schedule.runs.size();
    append_ranges(plan.schedule->backward, activations.captured.runs, schedule.runs);
    for (const PinnedTransfer& transfer : plan.schedule->offload) {
      schedule.transfers.push_back(unpin_transfer(activations, transfer));
    }
    verify(activations.graph, schedule);
    return schedule;
  } catch (const GraphError& error) {
    throw PlanError(plan.source, 0, 0, concat("its \"schedule\" is invalid: ", error.what()));
  }
}

}  // namespace lowtide
