#include "recompute/offload/gaps.h"

#include <algorithm>
#include <utility>

namespace lowtide {
namespace {

class GapFinder {
 public:
  GapFinder(Gaps& result, const Graph& graph, const Program& program, const Usage& usage,
            const std::vector<Bytes>& allocated, const std::vector<Bytes>& copied,
            const Homes& homes)
      : result_(result),
        graph_(graph),
        program_(program),
        usage_(usage),
        allocated_(allocated),
        copied_(copied),
        homes_(homes),
        idle_(program.slots.size()),
        has_left_(program.slots.size()) {}

  void run(const CostTable& costs) {
    const Occupancy plain = occupancy(graph_, program_, allocated_, usage_, costs.scratch);
    count_moments(plain, costs);
    std::size_t run = 0;
    for (std::size_t s = 0; s < program_.steps.size(); ++s) {
      const Step& step = program_.steps[s];
      if (graph_.is_view(step.node)) continue;
      for (const SlotId read : step.reads) note_read(program_.slots[read].storage, run, plain);
      if (plain.runs[s]) note_gradient(step, run, plain);
      ++run;
      for (const SlotId slot : step.fills) {
        if (slot != kNone) idle_[slot] = run;
      }
    }
    std::ranges::stable_sort(result_.all, {}, &Gap::idle);
  }

 private:
  // A run's views share its moment, and those that end the forward pass have the one before.
  void count_moments(const Occupancy& plain, const CostTable& costs) {
    result_.times = {0};
    for (std::size_t s = 0; s <= program_.steps.size(); ++s) {
      const std::size_t run = result_.times.size() - 1;
      if (s == program_.backward_begin) {
        result_.turn = run;
        for (auto at = moments_.rbegin(); at != moments_.rend() && *at == run && run > 0; ++at)
          --*at;
        moments_.push_back(run);
      }
      if (s == program_.steps.size()) break;
      moments_.push_back(s < program_.backward_begin ? run : run + 1);
      const NodeId n = program_.steps[s].node;
      if (graph_.is_view(n)) continue;
      result_.times.push_back(result_.times.back() + (plain.runs[s] ? costs.seconds[n] : 0));
    }
    std::vector<Bytes> levels(result_.times.size());
    for (std::size_t m = 0; m < moments_.size(); ++m) {
      levels[moments_[m]] = std::max(levels[moments_[m]], plain.levels[m]);
    }
    result_.levels = Levels(std::move(levels));
  }

  // The first moment that no longer needs the storage.
  [[nodiscard]] std::size_t death(SlotId slot, const Occupancy& plain) const {
    const int last = plain.deaths[slot];
    if (last == Occupancy::kForever) return result_.times.size();
    return last == kNone ? 0 : moments_[last] + 1;
  }

  void note_read(SlotId slot, std::size_t run, const Occupancy& plain) {
    const ValueId storage = program_.slots[slot].value;
    const int maker = program_.slots[slot].step;
    const std::size_t idle = std::exchange(idle_[slot], run + 1);
    const bool is_weight = maker == kNone;
    if (idle > run || (is_weight ? !usage_.streams(slot) : homes_.empty())) return;
    const std::size_t dies = death(slot, plain);
    Gap gap{.kind = is_weight ? Gap::Kind::kWeight : Gap::Kind::kActivation,
            .storage = storage,
            .copied = copied_[storage],
            .bytes = allocated_[storage],
            .idle = idle,
            .needed = run,
            .end = std::min(result_.after_fetch(run), dies),
            .is_fetched = result_.after_fetch(run) < dies};
    const bool is_first = is_weight && !has_left_[slot];
    const bool spans_turn = result_.spans_turn(gap);
    if (is_first) result_.levels.add(0, dies, gap.bytes);
    if (is_weight) {
      // No copy of a weight outlasts a pass, since the caller may change it in between.
      gap.is_optional = !is_first && !spans_turn;
    } else {
      const Home home = homes_[storage];
      // What is spared for a later backward stays in the stash, wherever this one puts it.
      const bool is_free = home == Home::kHost && plain.deaths[slot] != Occupancy::kForever;
      if (home == Home::kDevice || program_.steps[maker].repeat || !(spans_turn || is_free)) return;
      gap.is_optional = home == Home::kHost;
    }
    if (gap.is_optional && result_.after_release(idle) >= gap.end) return;
    has_left_[slot] = true;
    result_.levels.add(result_.after_release(idle), gap.end, -gap.bytes);
    result_.all.push_back(gap);
  }

  void note_gradient(const Step& step, std::size_t run, const Occupancy& plain) {
    const Node& node = graph_.nodes[step.node];
    if (node.op != ops::kGradient || step.reads.empty() || !usage_.streams(index_argument(node)))
      return;
    const ValueId weight = graph_.inputs[index_argument(node)].value;
    const SlotId slot = program_.slots[step.reads.front()].storage;
    // A storage that has further uses may be overwritten by them, so its copy is awaited at once.
    const bool is_last = program_.slots[slot].step != kNone && !has_left_[slot] &&
                         death(slot, plain) == result_.after_fetch(run) + 1;
    result_.all.push_back({.kind = Gap::Kind::kGradient,
                           .storage = weight,
                           .copied = copied_[weight],
                           .bytes = allocated_[program_.slots[slot].value],
                           .idle = run + 1,
                           .needed = is_last ? result_.times.size() - 1 : run + 1,
                           .end = result_.times.size(),
                           .is_fetched = false,
                           .is_optional = false});
  }

  Gaps& result_;
  const Graph& graph_;
  const Program& program_;
  const Usage& usage_;
  const std::vector<Bytes>& allocated_;
  const std::vector<Bytes>& copied_;
  const Homes& homes_;
  std::vector<std::size_t> moments_;  // By moment of the simulation.
  std::vector<std::size_t> idle_;     // By slot: the position after its latest use.
  std::vector<bool> has_left_;        // By slot.
};

}  // namespace

Gaps::Gaps(const Graph& graph, const Program& program, const Usage& usage, const CostTable& costs,
           const std::vector<Bytes>& allocated, const std::vector<Bytes>& copied,
           const Homes& homes) {
  GapFinder(*this, graph, program, usage, allocated, copied, homes).run(costs);
}

}  // namespace lowtide
