#pragma once

#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "core/fusion/size.h"
#include "core/ir/expr.h"

namespace lowtide::fusion {

// The arithmetic that some code did on sizes, with a guard for each decision that it took on them.
// For other inputs that pass every guard, the code would take the same path, so replaying the
// arithmetic gives its results without running it. It must outlive the sizes that it hands out.
class SizeTrace {
 public:
  // What each step gives in one replay.
  class Values {
   public:
    // The constant that a size of the trace has become.
    [[nodiscard]] Size of(const Size& size) const {
      return size.step_ == nullptr ? size.value_ : by_step_[size.step_->index];
    }

   private:
    friend class SizeTrace;
    std::vector<std::int64_t> by_step_;
  };

  SizeTrace() = default;
  SizeTrace(const SizeTrace&) = delete;
  SizeTrace& operator=(const SizeTrace&) = delete;

  // Inputs. `evaluated` gives the bits of a double if `is_real`. The n-th call of `argument` stands
  // for the n-th of replay()'s arguments.
  Size evaluated(const Expr& expr, bool is_real, const Bindings& bindings);
  Size argument(std::int64_t value);

  // Empty if a guard fails. Throws GraphError as Expr::evaluate does.
  [[nodiscard]] std::optional<Values> replay(const Bindings& bindings,
                                             std::span<const std::int64_t> arguments) const;

 private:
  friend class Size;
  using Step = Size::Step;

  struct Evaluation {
    Expr expr;
    bool is_real;
    int step;
  };

  Step& add(std::int64_t value);
  int step_of(const Size& size);

  std::deque<Step> steps_;
  std::vector<Evaluation> evaluations_;  // In the order of their steps.
  std::vector<int> arguments_;           // Steps.
  // Equal steps are recorded once.
  std::map<std::pair<std::string, bool>, int> by_text_;
  std::map<std::int64_t, int> constants_;
  std::map<std::tuple<std::uintptr_t, int, int>, int> operations_;
};

// Evaluates a graph's expressions, as inputs of a trace if there is one.
class Evaluator {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor)
  Evaluator(const Bindings& bindings, SizeTrace* trace = nullptr)
      : bindings_(bindings), trace_(trace) {}

  [[nodiscard]] Size integer(const Expr& expr) const;
  [[nodiscard]] std::vector<Size> integers(const std::vector<Expr>& exprs) const;
  [[nodiscard]] Real real(const Expr& expr) const;

 private:
  const Bindings& bindings_;
  SizeTrace* trace_;
};

}  // namespace lowtide::fusion
