#include "orttraining/profiler/op_observer.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <deque>
#include <exception>
#include <mutex>
#include <unordered_map>

#include "orttraining/profiler/cuda_blocks.h"
#include "orttraining/profiler/phase_detection.h"
#include "orttraining/profiler/tracer.h"

namespace lowtide::profiler {
namespace {

constexpr std::string_view kNodePrefix = "autograd::engine::evaluate_function: ";

// Where the latest autograd nodes were made, by the sequence numbers of each thread.
class NodePlaces {
 public:
  // Never destroyed: an operator may still be running on another thread.
  static NodePlaces& instance() {
    static auto* const places = new NodePlaces;
    return *places;
  }

  // The nodes that this thread makes from now on are made at `place`.
  void note(Place place) {
    const std::uint64_t next = at::sequence_number::peek();
    const std::scoped_lock lock(mutex_);
    std::deque<Run>& runs = threads_[at::RecordFunction::currentThreadId()];
    if (!runs.empty() && runs.back().first == next) runs.pop_back();
    if (runs.empty() || runs.back().place != place) runs.push_back({next, place});
    if (runs.size() > kMaxRuns) runs.pop_front();
  }

  Place find(std::uint64_t thread, std::uint64_t number) {
    const std::scoped_lock lock(mutex_);
    const std::deque<Run>& runs = threads_[thread];
    const auto after = std::ranges::upper_bound(runs, number, {}, &Run::first);
    return after == runs.begin() ? Place{} : std::prev(after)->place;
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    threads_.clear();
  }

 private:
  static constexpr std::size_t kMaxRuns = 200'000;

  struct Run {
    std::uint64_t first;
    Place place;
  };

  std::mutex mutex_;
  std::unordered_map<std::uint64_t, std::deque<Run>> threads_;
};

struct Range final : at::ObserverContext {
  enum class Kind : std::uint8_t { kOperator, kNode, kFunction };

  Kind kind = Kind::kOperator;
  std::optional<Work> outer;  // If this range has replaced it.
  std::optional<PhaseScope> phase;
  std::uint64_t serial = tracing::serial();
  std::uint64_t sequence_number = at::sequence_number::peek();
  int exceptions = std::uncaught_exceptions();
};

// An exception passes through every enclosing range, and only the innermost saw the memory as it
// was.
thread_local bool has_noted_failure = false;

torch::autograd::AccumulateGrad* current_accumulator() {
  return dynamic_cast<torch::autograd::AccumulateGrad*>(torch::autograd::get_current_node().get());
}

Work work_of_node(std::string_view name) {
  Work work{
      .op = intern(name), .in_plain_backward = !c10::GradMode::is_enabled(), .in_backward = true};
  const auto node = torch::autograd::get_current_node();
  if (node && current_accumulator() == nullptr) {
    work.place = NodePlaces::instance().find(node->thread_id(), node->sequence_nr());
  }
  return work;
}

void locate(Work& work, Range& range) {
  const bool builds_graph = c10::GradMode::is_enabled();
  if (work.in_backward && !builds_graph) return;  // The node's place holds.
  if (current_phase() == RunPhase::kOptimizer && !builds_graph) return;
  if (work.in_plain_backward) range.phase.emplace(RunPhase::kRecompute);
  const Place found = tracing::frontend().locate();
  if (!work.in_backward || !found.module.empty()) work.place = found;
  if (builds_graph) NodePlaces::instance().note(work.place);
}

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& function) {
  if (!tracing::is_on()) return nullptr;
  has_noted_failure = false;
  auto range = std::make_unique<Range>();
  Work& work = current_work();
  const std::string_view name = function.name();
  if (name.starts_with(kNodePrefix)) {
    range->kind = Range::Kind::kNode;
    range->outer = std::exchange(work, work_of_node(name.substr(kNodePrefix.size())));
    return range;
  }
  // Any other range with a sequence number is the forward of an autograd.Function.
  const bool is_operator = name.find("::") != std::string_view::npos;
  if (!is_operator && function.seqNr() < 0) return nullptr;
  if (!is_operator) range->kind = Range::Kind::kFunction;
  if (work.in_op) return range;

  poll_cuda_blocks();
  range->outer = work;
  work.op = intern(name);
  work.in_op = true;  // Before locating, which may collect garbage and so run operators.
  locate(work, *range);
  work.in_op = is_operator;
  return range;
}

void describe_results(const at::RecordFunction& function, const Range& range) {
  const bool differentiable = at::sequence_number::peek() != range.sequence_number;
  const auto describe = [&](const c10::IValue& result) {
    if (result.isTensor()) tracing::describe(result.toTensor(), range.serial, differentiable);
  };
  for (const c10::IValue& result : function.outputs()) {
    describe(result);
    if (result.isTensorList()) std::ranges::for_each(result.toListRef(), describe);
  }
}

void leave(const at::RecordFunction& function, at::ObserverContext* context) {
  if (context == nullptr) return;
  auto& range = static_cast<Range&>(*context);
  const auto restore = c10::make_scope_exit([&] {
    range.phase.reset();
    if (range.outer) current_work() = *range.outer;
  });
  if (std::uncaught_exceptions() > range.exceptions) {
    if (!std::exchange(has_noted_failure, true)) tracing::fail();
  } else if (range.kind == Range::Kind::kNode) {
    if (const auto* node = current_accumulator()) {
      tracing::assign(node->variable.grad(), Category::kGradients, node->variable, "grad");
    }
  } else if (tracing::serial() != range.serial) {
    describe_results(function, range);
  }
}

void leave_user_range(const at::RecordFunction& range, at::ObserverContext* /*context*/) {
  if (tracing::is_on() && is_optimizer_step(range.name())) tracing::frontend().note_optimizer();
}

}  // namespace

OpObserver::OpObserver()
    : functions_(at::addGlobalCallback(at::RecordFunctionCallback(&enter, &leave)
                                           .needsOutputs(true)
                                           .scopes({at::RecordScope::FUNCTION}))),
      optimizers_(at::addGlobalCallback(at::RecordFunctionCallback(nullptr, &leave_user_range)
                                            .scopes({at::RecordScope::USER_SCOPE}))) {}

OpObserver::~OpObserver() {
  at::removeCallback(functions_);
  at::removeCallback(optimizers_);
  NodePlaces::instance().clear();
}

}  // namespace lowtide::profiler
