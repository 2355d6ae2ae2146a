#include "recompute/step/residency.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "recompute/step/variant_planner.h"

namespace lowtide {
namespace {

// A smaller weight takes longer to launch a copy of than to copy.
constexpr Bytes kSmallWeight = Bytes{1} << 20;
// The shares of the room that small weights and trained ones get before the step gets any.
constexpr Bytes kSmallDivisor = 8;
constexpr Bytes kTrainedDivisor = 3;
// Weights that fit are streamed only if that makes the step so much faster.
constexpr double kGainOverResident = 1.1;
// More weights stay for as long as each further share gains this much.
constexpr double kGainOfShare = 1.01;
// Transfers that make a step this much longer are not hidden.
constexpr double kWaitingStep = 1.04;
// A step keeps this much more than its plan needs, for batches that are somewhat larger.
constexpr double kRoomForLargerBatches = 1.1;

// The first n numbers, for any n, are spread evenly over the unit interval.
double spread(std::size_t index) {
  constexpr double kGoldenRatio = 0.6180339887498949;
  return std::fmod(static_cast<double>(index) * kGoldenRatio, 1.0);
}

struct Weight {
  int input = kNone;
  Bytes bytes = 0;
  Bytes cost = 0;  // If it stays: with its gradient and its optimizer state.
  bool is_trained = false;
};

// The weights that stay are always a leading part of one order.
class Chooser {
 public:
  Chooser(StepPlanner& planner, Request request, const ResidencyProblem& problem,
          CostSource& source)
      : planner_(planner),
        graph_(planner.captured()),
        request_(std::move(request)),
        problem_(problem),
        source_(source),
        room_(problem.room) {
    request_.usage.accumulating = true;  // Each weight's cost has its gradient.
    list_weights();
  }

  Residency choose() {
    if (const std::optional<Choice> saved = as_saved()) return {saved->streamed};
    const std::size_t first = first_count();
    std::optional<Choice> resident = fitting(weights_.size());
    const bool streams_trained =
        std::any_of(weights_.begin() + first, weights_.end(), std::mem_fn(&Weight::is_trained));
    if (resident && (streams_trained ||
                     resident->call.seconds <= kGainOverResident * least_seconds(resident->call)))
      return {resident->streamed};

    std::optional<Choice> best = fitting(first);
    if (!best && first > 0) best = fitting(0);
    if (!best) return resident ? Residency{resident->streamed} : refusal();
    best = with_more_resident(*std::move(best));
    const bool stays = resident && resident->call.seconds <= kGainOverResident * best->call.seconds;
    return {stays ? resident->streamed : best->streamed};
  }

 private:
  struct Choice {
    std::size_t count = 0;  // Of those that stay.
    std::vector<bool> streamed;
    PlannedCall call;
  };

  // Small ones come first, then those whose update would fall to the host, and among the others the
  // largest, which are at the ends of a pass where no kernel hides them. Equal ones are spread over
  // the layers, so that the link's load stays even.
  void list_weights() {
    std::set<int> trained;
    std::set<ValueId> fixed;
    for (const Node& node : graph_.nodes) {
      if (node.op == ops::kGradient) trained.insert(index_argument(node));
    }
    for (const Output& output : graph_.outputs) {
      fixed.insert(graph_.root(output.value));
      if (output.updates != kNone) fixed.insert(graph_.inputs[output.updates].value);
    }
    const Bindings sizes = complete_bindings(graph_, request_.sizes);
    for (int i = 0; std::cmp_less(i, graph_.inputs.size()); ++i) {
      if (!problem_.movable[i]) continue;
      const ValueId value = graph_.inputs[i].value;
      const Bytes bytes = cuda_block_bytes(graph_.values[value].bytes.evaluate_integer(sizes));
      const double copies = trained.contains(i) ? 2 + problem_.state : 1;
      const Weight weight{i, bytes, static_cast<Bytes>(copies * static_cast<double>(bytes)),
                          trained.contains(i)};
      if (fixed.contains(value) || bytes == 0) {
        room_ -= weight.cost;
      } else {
        weights_.push_back(weight);
      }
    }
    std::vector<Bytes> by_size;
    by_size.reserve(weights_.size());
    for (const Weight& weight : weights_) by_size.push_back(weight.bytes);
    std::ranges::sort(by_size, std::greater<>());
    constexpr std::size_t kEnds = 2;  // An embedding and a head.
    const Bytes usual = by_size.size() > kEnds ? by_size[kEnds] : 0;
    std::ranges::sort(weights_, {}, [&](const Weight& w) {
      return std::tuple(w.bytes >= kSmallWeight, !w.is_trained, w.bytes <= usual, spread(w.input));
    });
  }

  [[nodiscard]] Bytes cost_of(std::size_t count) const {
    Bytes cost = 0;
    for (std::size_t w = 0; w < count; ++w) cost += weights_[w].cost;
    return cost;
  }

  [[nodiscard]] std::size_t count_within(Bytes bytes) const {
    std::size_t count = 0;
    while (count < weights_.size() && (bytes -= weights_[count].cost) >= 0) ++count;
    return count;
  }

  // Adapters stay, since the host updates weights far more slowly than the link moves them.
  [[nodiscard]] std::size_t first_count() const {
    const auto count_while = [&](const auto& holds) {
      return static_cast<std::size_t>(std::ranges::find_if_not(weights_, holds) - weights_.begin());
    };
    const std::size_t small = count_while([](const Weight& w) { return w.bytes < kSmallWeight; });
    const std::size_t trained =
        count_while([](const Weight& w) { return w.bytes < kSmallWeight || w.is_trained; });
    if (cost_of(trained) <= room_ / kTrainedDivisor) return trained;
    return std::min(small, count_within(room_ / kSmallDivisor));
  }

  [[nodiscard]] std::vector<bool> streamed_beyond(std::size_t count) const {
    std::vector<bool> streamed(graph_.inputs.size());
    for (std::size_t w = count; w < weights_.size(); ++w) streamed[weights_[w].input] = true;
    return streamed;
  }

  [[nodiscard]] Request request_with(const std::vector<bool>& streamed) const {
    Request request = request_;
    request.usage.streamed =
        std::ranges::count(streamed, true) > 0 ? streamed : std::vector<bool>();
    return request;
  }

  std::optional<Choice> fitting(std::size_t count, std::vector<bool> streamed, Bytes cost) {
    // The second margin is for the segments that hold the weights, and for the first margin's sake.
    const Limit limit = problem_.limit.within(
        static_cast<Bytes>(static_cast<double>(room_ - cost) * (1 - (2 * kRoomMargin))));
    if (limit.hard == 0) return {};
    PlannedCall call =
        planner_.plan_afresh(request_with(streamed), limit.goal, source_, /*may_scale=*/true);
    if (call.peak > limit.hard) return {};
    return Choice{count, std::move(streamed), std::move(call)};
  }

  std::optional<Choice> fitting(std::size_t count) {
    return fitting(count, streamed_beyond(count), cost_of(count));
  }

  std::optional<Choice> as_saved() {
    if (problem_.saved.empty()) return {};
    const std::set<std::string> labels(problem_.saved.begin(), problem_.saved.end());
    std::vector<bool> streamed(graph_.inputs.size());
    Bytes cost = 0;
    for (const Weight& weight : weights_) {
      streamed[weight.input] = labels.contains(graph_.inputs[weight.input].label);
      cost += streamed[weight.input] ? 0 : weight.cost;
    }
    return fitting(0, std::move(streamed), cost);
  }

  // What the step leaves free goes to weights. Where kernels still wait for the link, the step's
  // share is then halved for as long as that saves more than its recomputation costs.
  Choice with_more_resident(Choice best) {
    Bytes share = static_cast<Bytes>(kRoomForLargerBatches * static_cast<double>(best.call.peak));
    if (const std::size_t count = count_within(room_ - share); count > best.count) {
      std::optional<Choice> fuller = fitting(count);
      if (fuller && fuller->call.seconds <= best.call.seconds * kGainOfShare)
        best = *std::move(fuller);
    }
    while (best.call.seconds > (best.call.seconds - best.call.transfer_seconds) * kWaitingStep &&
           best.count < weights_.size()) {
      share = (room_ - cost_of(best.count)) / 2;
      const std::size_t count = count_within(room_ - share);
      std::optional<Choice> next = count > best.count ? fitting(count) : std::nullopt;
      if (!next || next->call.seconds * kGainOfShare > best.call.seconds) break;
      best = *std::move(next);
    }
    return best;
  }

  [[nodiscard]] double least_seconds(const PlannedCall& call) const {
    CostSource known;
    return VariantPlanner(call.variant, request_, planner_.costs(*call.variant, request_.sizes),
                          known, nullptr)
        .least_seconds();
  }

  Residency refusal() {
    const Request request = request_with(streamed_beyond(0));
    const PlannedCall smallest =
        planner_.plan_afresh(request, Goal::smallest(), source_, /*may_scale=*/true);
    const BudgetError error = planner_.refusal(problem_.limit.hard, smallest, request);
    if (smallest.peak > problem_.limit.hard) throw BudgetError(error);
    const auto needed =
        static_cast<Bytes>(std::ceil(static_cast<double>(smallest.peak) / (1 - (2 * kRoomMargin))));
    return {streamed_beyond(0), std::max<Bytes>(needed + 1 - room_, 1), error.cause()};
  }

  StepPlanner& planner_;
  const Graph& graph_;
  Request request_;
  const ResidencyProblem& problem_;
  CostSource& source_;
  Bytes room_;  // Without the weights that the graph changes or returns, which have to stay.
  std::vector<Weight> weights_;
};

}  // namespace

Residency choose_residency(StepPlanner& planner, Request request, const ResidencyProblem& problem,
                           CostSource& source) {
  return Chooser(planner, std::move(request), problem, source).choose();
}

}  // namespace lowtide
