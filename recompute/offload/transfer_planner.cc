#include "recompute/offload/transfer_planner.h"

#include <algorithm>
#include <ranges>
#include <tuple>
#include <utility>

namespace lowtide {
namespace {

// Transfers are timed for this share of the link's rate, since ops run faster in a row than alone.
constexpr double kHeadroom = 0.75;
// Kernels are this much slower while a copy runs.
constexpr double kInterference = 0.02;

std::vector<Bytes> offloadable_bytes(const Graph& graph, const Bindings& sizes) {
  const std::vector<bool> allowed = offloadable_storages(graph);
  std::vector<Bytes> bytes(allowed.size());
  for (std::size_t v = 0; v < bytes.size(); ++v) {
    if (allowed[v]) bytes[v] = std::max<Bytes>(graph.values[v].bytes.evaluate_integer(sizes), 0);
  }
  return bytes;
}

}  // namespace

// A storage that waits on the device from before run `idle` until run `needed`.
struct TransferPlanner::Stay {
  ValueId storage = kNone;
  std::size_t idle = 0, needed = 0;
};

TransferPlanner::TransferPlanner(const Graph& graph, const Bindings& sizes, const Usage& usage,
                                 const CostTable& costs, const std::vector<Demand>& demands)
    : graph_(graph), sizes_(sizes), usage_(usage), costs_(costs), demands_(demands) {
  if (costs.link.capacity > 0) bytes_ = offloadable_bytes(graph, sizes);
}

bool TransferPlanner::is_demanded(ValueId storage) const {
  return !demands_.empty() && demands_[storage] == Demand::kOffload;
}

Bytes TransferPlanner::host_bytes(ValueId storage) const {
  return (bytes_[storage] + kHostAlignment - 1) / kHostAlignment * kHostAlignment;
}

bool TransferPlanner::has_choices() const {
  return std::ranges::any_of(bytes_, [&](Bytes bytes) {
    return bytes > 0 && costs_.link.least_bytes <= bytes && bytes <= costs_.link.capacity;
  });
}

bool TransferPlanner::fits_host(const Schedule& schedule) const {
  if (bytes_.empty()) return schedule.transfers.empty();
  Bytes total = 0;
  for (const Transfer& transfer : schedule.transfers) total += host_bytes(transfer.storage);
  return total <= costs_.link.capacity;
}

// By run, and one more for the end.
std::vector<double> TransferPlanner::start_times(const Program& program,
                                                 const std::vector<bool>& running) const {
  std::vector<double> times = {0};
  for (std::size_t s = 0; s < program.steps.size(); ++s) {
    const NodeId n = program.steps[s].node;
    if (graph_.is_view(n)) continue;
    const bool runs = s < program.backward_begin || running[s];
    times.push_back(times.back() + (runs ? costs_.seconds[n] : 0));
  }
  return times;
}

std::vector<TransferPlanner::Stay> TransferPlanner::stays(const Program& program,
                                                          const std::vector<bool>& running) const {
  std::vector<Stay> by_slot(program.slots.size());
  std::size_t run = 0;
  for (std::size_t s = 0; s < program.steps.size(); ++s) {
    const Step& step = program.steps[s];
    if (graph_.is_view(step.node)) continue;
    for (const SlotId read : step.reads) {
      const SlotId slot = program.slots[read].storage;
      Stay& stay = by_slot[slot];
      if (s < program.backward_begin) {
        stay.idle = run + 1;
      } else if (std::cmp_less(program.slots[slot].step, program.backward_begin)) {
        if (stay.needed == 0) stay.needed = run;
        const ValueId storage = program.slots[slot].value;
        if (running[s] || is_demanded(storage)) stay.storage = storage;
      }
    }
    ++run;
    for (const SlotId slot : step.fills) {
      if (slot != kNone) by_slot[slot].idle = run;
    }
  }
  std::erase_if(by_slot, [&](const Stay& stay) {
    return stay.storage == kNone || bytes_[stay.storage] == 0 ||
           (bytes_[stay.storage] < costs_.link.least_bytes && !is_demanded(stay.storage));
  });
  return by_slot;
}

// The storages that stay longest go first. Each is stored after the one before it and fetched ahead
// of it, so every absence lies within the earlier ones, and any leading part of the queue is a
// plan.
std::vector<Transfer> TransferPlanner::queue(const Schedule& schedule,
                                             const Program& program) const {
  const std::vector<bool> running = select_backward(graph_, program, usage_.seeded).runs;
  const std::vector<double> times = start_times(program, running);
  const std::size_t turn = schedule.backward_begin;
  const double forward = times[turn];
  const double backward = times.back() - forward;
  std::vector<Stay> waiting = stays(program, running);
  std::ranges::stable_sort(waiting, {}, [&](const Stay& stay) {
    return (times[stay.idle] * backward) - (times[stay.needed] * forward);
  });

  Bytes room = costs_.link.capacity;
  Bytes demanded = 0;
  std::erase_if(waiting, [&](const Stay& stay) {
    if (!is_demanded(stay.storage)) return false;
    if (host_bytes(stay.storage) > room) return true;
    room -= host_bytes(stay.storage);
    demanded += bytes_[stay.storage];
    return false;
  });
  // Where the demands are more than the link hides, kernels will wait, which stretches their time.
  const auto pace = [&](double rate, double span) {
    const double seconds_per_byte = 1 / (kHeadroom * rate);
    return demanded == 0 ? seconds_per_byte
                         : std::min(seconds_per_byte, span / static_cast<double>(2 * demanded));
  };
  const double store_pace = pace(costs_.link.store_rate, forward);
  const double fetch_pace = pace(costs_.link.fetch_rate, backward);
  const double hidden =
      kHeadroom * std::min(costs_.link.store_rate * forward, costs_.link.fetch_rate * backward);
  if (demanded > 0) {
    const double spare = hidden - (2 * static_cast<double>(demanded));
    room = static_cast<Bytes>(std::min(static_cast<double>(room), std::max(spare, 0.0)));
  }

  std::vector<Transfer> transfers;
  std::size_t store = 0;
  double stored = 0;              // When the latest store ends.
  double fetched = times.back();  // When the latest fetch must begin.
  for (const auto& [storage, idle, needed] : waiting) {
    const auto bytes = static_cast<double>(bytes_[storage]);
    const std::size_t begin = std::max(store, idle);
    const double end = std::max(stored, times[begin]) + (bytes * store_pace);
    const double start = std::min(fetched, times[needed]) - (bytes * fetch_pace);
    if (!is_demanded(storage)) {
      if (end > forward || start < forward || host_bytes(storage) > room) continue;
      room -= host_bytes(storage);
    }
    const std::size_t release = std::ranges::lower_bound(times, end) - times.begin();
    const std::size_t after = std::ranges::upper_bound(times, start) - times.begin();
    transfers.push_back({storage, begin, std::clamp(release, begin, turn),
                         std::clamp(after, turn + 1, needed + 1) - 1});
    if (transfers.size() == kMaxTransfers) break;
    store = begin;
    stored = end;
    fetched = start;
  }
  return transfers;
}

OffloadPlan TransferPlanner::place(Schedule schedule, Bytes budget) const {
  if (!lowerer_) {
    lowerer_.emplace(graph_);
    allocated_bytes_ = storage_bytes(graph_, sizes_);
  }
  Program program = lowerer_->lower(schedule);
  const bool asks = budget != kAnyPeak || std::ranges::count(demands_, Demand::kOffload) > 0;
  const std::vector<Transfer> all =
      bytes_.empty() || !asks ? std::vector<Transfer>() : queue(schedule, program);
  schedule.transfers = all;
  program.transfers = lower_transfers(graph_, schedule, program);
  const TransferEffects effects(graph_, program, allocated_bytes_, usage_, costs_.scratch);
  std::vector<bool> taken(all.size());
  const auto peak_with = [&](std::size_t leading) {
    for (std::size_t i = 0; i < all.size(); ++i)
      taken[i] = i < leading || is_demanded(all[i].storage);
    return effects.peak_with(taken);
  };
  std::size_t leading = 0;
  if (budget != kAnyPeak && !all.empty()) {
    const Bytes goal = std::max(budget, peak_with(all.size()));
    const auto counts = std::views::iota(0, static_cast<int>(all.size()));
    leading = std::ranges::partition_point(counts, [&](int k) { return peak_with(k) > goal; }) -
              counts.begin();
  }
  const Bytes peak = peak_with(leading);
  schedule.transfers.clear();
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (taken[i]) schedule.transfers.push_back(all[i]);
  }
  const double added = seconds(schedule, program);
  return {std::move(schedule), peak, added};
}

double TransferPlanner::seconds(const Schedule& schedule, const Program& program) const {
  if (schedule.transfers.empty() || bytes_.empty()) return 0;
  const std::vector<bool> running = select_backward(graph_, program, usage_.seeded).runs;
  const std::vector<double> times = start_times(program, running);
  std::vector<std::size_t> needed(graph_.values.size(), schedule.runs.size());
  for (const Stay& stay : stays(program, running)) needed[stay.storage] = stay.needed;

  struct Event {
    std::size_t run;
    bool is_fetch, waits;
    std::size_t transfer;
  };
  std::vector<Event> events;
  const std::size_t count = schedule.transfers.size();
  for (std::size_t i = 0; i < count; ++i) {
    const Transfer& stored = schedule.transfers[i];
    events.push_back({stored.store, false, false, i});
    events.push_back({stored.release, false, true, i});
    const Transfer& fetched = schedule.transfers[count - 1 - i];
    events.push_back({fetched.fetch, true, false, count - 1 - i});
    events.push_back({needed[fetched.storage], true, true, count - 1 - i});
  }
  std::ranges::stable_sort(events, {},
                           [](const Event& e) { return std::tuple(e.run, e.is_fetch, e.waits); });
  std::vector<double> ends(count);
  double waited = 0;
  double busy = 0;
  double link_free = 0;
  for (const auto& [run, is_fetch, waits, i] : events) {
    const double now = times[run] + waited;
    if (waits) {
      waited += std::max(ends[i] - now, 0.0);
      continue;
    }
    const double copy = static_cast<double>(bytes_[schedule.transfers[i].storage]) /
                        (is_fetch ? costs_.link.fetch_rate : costs_.link.store_rate);
    ends[i] = link_free = std::max(link_free, now) + copy;
    busy += copy;
  }
  return waited + (kInterference * busy);
}

Bytes largest_offloadable(const Graph& graph, const Bindings& sizes) {
  const std::vector<Bytes> bytes = offloadable_bytes(graph, sizes);
  return bytes.empty() ? 0 : std::ranges::max(bytes);
}

}  // namespace lowtide
