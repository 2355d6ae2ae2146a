#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <random>

#include "recompute/segments/segment_choice.h"
#include "recompute/segments/trace_history.h"

namespace lowtide {
namespace {

StepTrace random_trace(std::mt19937& random, bool has_groups) {
  const auto draw = [&](Bytes most) {
    return std::uniform_int_distribution<Bytes>(0, most)(random);
  };
  StepTrace trace;
  for (Bytes i = 2 + draw(3); i >= 0; --i) {
    SegmentRecord& segment = trace.segments.emplace_back();
    for (Bytes k = draw(2); k >= 0; --k) {
      segment.options.all.push_back({draw(40), draw(5), draw(30), draw(30),
                                     static_cast<double>(1 + draw(20)), 3, draw(4) > 0});
    }
    std::ranges::sort(segment.options.all, {}, &Footprint::seconds);
    segment.taken = segment.options.all.back();
    segment.forward_base = draw(20);
    segment.backward_base = draw(40);
    segment.forward_rise = segment.taken.forward_rise + draw(2);
    segment.backward_rise = segment.taken.backward_rise + draw(2);
    segment.gap = draw(50);
  }
  if (has_groups) trace.segments.front().group = {.size = 2, .interior = draw(15)};
  return trace;
}

// Calls `visit` with the cost of every combination.
void for_each_combination(const StepTrace& trace, std::vector<SegmentChoice> chosen,
                          const std::function<void(StepCost)>& visit) {
  if (chosen.size() == trace.segments.size()) return visit(cost_of(trace.segments, chosen));
  const SegmentRecord& next = trace.segments[chosen.size()];
  chosen.emplace_back();
  for (const Footprint& option : next.options.all) {
    for (const bool checkpoints : {false, true}) {
      chosen.back() = {option, checkpoints};
      if (!checkpoints || next.group.size > 0) for_each_combination(trace, chosen, visit);
    }
  }
}

TEST(SegmentChoice, IsTheFastestCombinationThatFits) {
  std::mt19937 random(0);  // NOLINT(cert-msc51-cpp,bugprone-random-generator-seed)
  for (int round = 0; round < 300; ++round) {
    const StepTrace trace = random_trace(random, /*has_groups=*/false);
    const Bytes limit = 60 + (round % 100);
    double fastest = HUGE_VAL;
    Bytes smallest = kUnlimitedBytes;
    for_each_combination(trace, {}, [&](StepCost cost) {
      smallest = std::min(smallest, cost.peak);
      if (cost.peak <= limit) fastest = std::min(fastest, cost.seconds);
    });
    const SegmentChoices choices = choose_options(trace.segments, Goal::fit(limit));
    EXPECT_EQ(choices.peak <= limit ? choices.seconds : HUGE_VAL, fastest) << round;
    EXPECT_LE(choose_options(trace.segments, Goal::smallest()).peak, smallest + (smallest / 200))
        << round;
  }
}

TEST(SegmentChoice, CheckpointsAGroupOnlyWhereThatHelps) {
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp,bugprone-random-generator-seed)
  int helped = 0;
  for (int round = 0; round < 300; ++round) {
    const StepTrace trace = random_trace(random, /*has_groups=*/true);
    StepTrace without = trace;
    without.segments.front().group = {};
    const Goal goal = Goal::fit(60 + (round % 100));
    const SegmentChoices plain = choose_options(without.segments, goal);
    const SegmentChoices choices = choose_options(trace.segments, goal);
    EXPECT_EQ(choices.peak, cost_of(trace.segments, choices.of(trace.segments)).peak);
    if (goal.is_met_by(plain.peak)) {
      EXPECT_TRUE(goal.is_met_by(choices.peak) && choices.seconds <= plain.seconds) << round;
    } else {
      EXPECT_LE(choices.peak, plain.peak) << round;
      helped += static_cast<int>(goal.is_met_by(choices.peak));
    }
  }
  EXPECT_GT(helped, 10);
}

// A model of equal layers, each of which leaves an output and a gradient behind.
class InventedModel {
 public:
  static constexpr Bytes kOutput = 1000, kGradient = 300;

  // Gives the true peak.
  Bytes step(TraceHistory& history, int layers, std::int64_t rows) {
    level_ = peak_ = highest_ = 0;
    const CallShape shape{{rows}};
    SegmentedStep step(history.setup_for(shape), [&] { return std::make_unique<Meter>(*this); });
    SegmentOptions options{
        .all = {{800 * rows, 0, 800 * rows, 0, 3}, {0, 0, 800 * rows, 800 * rows, 4}},
        .leanest = 1,
        .is_complete = true,
        .unoptimized = {800 * rows}};
    std::vector<Footprint> taken;
    for (int i = 0; i < layers; ++i) {
      const auto decision =
          step.begin_forward(concat("layer ", i), [&](bool, Bytes) { return options; });
      taken.push_back(options.all[decision.option]);
      pass(taken.back().forward_rise, taken.back().stash);
      step.end_forward();
      pass(kOutput, kOutput);
    }
    seconds = step.seconds();
    predicted = step.predicted_peak();
    for (std::size_t i = taken.size(); i-- > 0;) {
      step.begin_backward(i);
      pass(taken[i].backward_rise, -taken[i].stash);
      step.end_backward(i);
      pass(kGradient, kGradient - kOutput);
    }
    if (std::optional<StepTrace> trace = step.finish())
      verdict = history.record(shape, *trace, step.ran_leanest());
    return highest_;
  }

  double seconds = 0;
  Bytes predicted = 0;  // Before backward.
  TraceHistory::Verdict verdict;

 private:
  class Meter final : public StepMeter {
   public:
    explicit Meter(InventedModel& model) : model_(model) {}
    Reading take() override { return {model_.level_, std::exchange(model_.peak_, model_.level_)}; }

   private:
    InventedModel& model_;
  };

  void pass(Bytes rise, Bytes net) {
    peak_ = std::max(peak_, level_ + rise);
    highest_ = std::max(highest_, peak_);
    level_ += net;
  }

  Bytes level_ = 0, peak_ = 0, highest_ = 0;
};

TraceHistory history_within(double bytes) {
  return TraceHistory(
      std::make_shared<BudgetState>(MemoryBudget{MemoryBudget::Kind::kBytes, bytes}));
}

TEST(SegmentedStep, StartsAtItsLeanestAndThenUsesTheBudget) {
  TraceHistory history = history_within(50'000);
  InventedModel model;
  EXPECT_EQ(model.step(history, 10, 10), 17'000 + 1000);
  EXPECT_EQ(model.seconds, 40);
  const Bytes peak = model.step(history, 10, 10);
  EXPECT_EQ(peak, model.predicted);
  EXPECT_TRUE(40'000 < peak && peak <= 50'000) << peak;
}

TEST(SegmentedStep, KeepsTheBudgetAtAnySizeAndDepthBelowThoseThatItHasSeen) {
  TraceHistory history = history_within(50'000);
  InventedModel model;
  model.step(history, 10, 20);
  std::mt19937 random(0);  // NOLINT(cert-msc51-cpp,bugprone-random-generator-seed)
  for (int call = 0; call < 200; ++call) {
    const int layers = std::uniform_int_distribution(7, 10)(random);
    EXPECT_LE(model.step(history, layers, std::uniform_int_distribution(1, 20)(random)), 50'000)
        << call;
  }
  model.step(history, 10, 3);
  EXPECT_EQ(model.seconds, 30);
}

TEST(SegmentedStep, AnImpossibleBudgetIsRefusedWithOneThatWorks) {
  TraceHistory history = history_within(5000);
  InventedModel model;
  model.step(history, 10, 10);
  ASSERT_TRUE(model.verdict.refusal);
  const Bytes minimum = model.verdict.refusal.value().minimum_bytes();
  TraceHistory enough = history_within(static_cast<double>(minimum));
  for (int call = 0; call < 3; ++call) EXPECT_LE(model.step(enough, 10, 10), minimum);
}

}  // namespace
}  // namespace lowtide
