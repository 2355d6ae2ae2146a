#include "core/fusion/size_trace.h"

#include <set>

namespace lowtide::fusion {
namespace {

std::int64_t input_value(const Expr& expr, bool is_real, const Bindings& bindings) {
  return is_real ? std::bit_cast<std::int64_t>(as_double(expr.evaluate(bindings)))
                 : expr.evaluate_integer(bindings);
}

}  // namespace

Size Size::record(Function function, const Size& a, const Size& b, std::int64_t value) {
  SizeTrace& trace = *(a.step_ != nullptr ? a.step_ : b.step_)->trace;
  const int left = trace.step_of(a);
  const int right = trace.step_of(b);
  const auto [at, is_new] =
      trace.operations_.try_emplace({reinterpret_cast<std::uintptr_t>(function), left, right});
  if (is_new) {
    Step& step = trace.add(value);
    step.function = function;
    step.a = left;
    step.b = right;
    at->second = step.index;
  }
  return Size(trace.steps_[at->second]);
}

Size::Step& SizeTrace::add(std::int64_t value) {
  return steps_.emplace_back(Step{this, static_cast<int>(steps_.size()), value});
}

int SizeTrace::step_of(const Size& size) {
  if (size.step_ != nullptr) return size.step_->index;
  const auto [at, is_new] = constants_.try_emplace(size.value_);
  if (is_new) at->second = add(size.value_).index;
  return at->second;
}

Size SizeTrace::evaluated(const Expr& expr, bool is_real, const Bindings& bindings) {
  const std::int64_t value = input_value(expr, is_real, bindings);
  std::set<std::string> symbols;
  expr.collect_symbols(symbols);
  if (symbols.empty()) return value;
  const auto [at, is_new] = by_text_.try_emplace({expr.text(), is_real});
  if (is_new) {
    at->second = add(value).index;
    evaluations_.push_back({expr, is_real, at->second});
  }
  return Size(steps_[at->second]);
}

Size SizeTrace::argument(std::int64_t value) {
  Step& step = add(value);
  arguments_.push_back(step.index);
  return Size(step);
}

std::optional<SizeTrace::Values> SizeTrace::replay(const Bindings& bindings,
                                                   std::span<const std::int64_t> arguments) const {
  if (arguments.size() != arguments_.size()) return std::nullopt;
  Values values;
  std::vector<std::int64_t>& by_step = values.by_step_;
  by_step.reserve(steps_.size());
  auto evaluation = evaluations_.begin();
  std::size_t argument = 0;
  // In the recorded order, since a guard may be what makes a later division safe.
  for (const Step& step : steps_) {
    std::int64_t value = step.value;
    if (step.function != nullptr) {
      value = step.function(by_step[step.a], by_step[step.b]);
    } else if (evaluation != evaluations_.end() && evaluation->step == step.index) {
      value = input_value(evaluation->expr, evaluation->is_real, bindings);
      ++evaluation;
    } else if (argument < arguments.size() && arguments_[argument] == step.index) {
      value = arguments[argument++];
    }
    if (step.is_guard && value != step.value) return std::nullopt;
    by_step.push_back(value);
  }
  return values;
}

Size Evaluator::integer(const Expr& expr) const {
  if (trace_ == nullptr) return expr.evaluate_integer(bindings_);
  return trace_->evaluated(expr, false, bindings_);
}

std::vector<Size> Evaluator::integers(const std::vector<Expr>& exprs) const {
  std::vector<Size> sizes;
  sizes.reserve(exprs.size());
  for (const Expr& expr : exprs) sizes.push_back(integer(expr));
  return sizes;
}

Real Evaluator::real(const Expr& expr) const {
  if (trace_ == nullptr) return as_double(expr.evaluate(bindings_));
  return Real::from_bits(trace_->evaluated(expr, true, bindings_));
}

}  // namespace lowtide::fusion
