#include <algorithm>
#include <deque>
#include <limits>
#include <optional>
#include <utility>

#include "core/fusion/loop_program.h"
#include "core/fusion/loop_writer.h"

namespace lowtide::fusion {
namespace {

constexpr std::size_t kMaxTasks = 32;

// Tasks that share one loop.
struct Nest {
  std::vector<Task> tasks;
  Nesting nesting;
  Size columns = 0;
};

// Gives each output and reduction, in order, to the latest loop that can take it.
class LoopLowering {
 public:
  explicit LoopLowering(const Formula& formula) : formula_(formula) {
    program_.arithmetic = formula.arithmetic;
    program_.inputs = static_cast<int>(formula.inputs.size());
    for (const Layout& layout : formula.inputs) program_.buffers.push_back(layout.type);
    for (const Layout& layout : formula.outputs) program_.buffers.push_back(layout.type);
  }

  LoopProgram run() {
    const std::vector<bool> used = used_terms();
    for (TermId id = 0; std::cmp_less(id, used.size()); ++id) {
      const Term& term = formula_.terms[id];
      if (used[id] && term.kind == Term::Kind::kReduce) {
        const auto buffer = static_cast<int>(program_.buffers.size());
        program_.buffers.push_back(formula_.arithmetic);
        program_.scratch.push_back(element_count(term.shape));
        place_all(reduction_task(formula_, id, buffer), dense_strides(term.shape));
      }
      for (int k = 0; std::cmp_less(k, formula_.results.size()); ++k) {
        if (formula_.results[k] != id) continue;
        const Layout& layout = formula_.outputs[k];
        place_all(output_task(id, layout, program_.inputs + k), layout.strides);
      }
    }
    write_loops();
    return std::move(program_);
  }

 private:
  [[nodiscard]] std::vector<bool> used_terms() const {
    std::vector<bool> used(formula_.terms.size());
    for (const TermId id : formula_.results) used[id] = true;
    for (std::size_t id = used.size(); id-- > 0;) {
      for (const TermId argument : formula_.terms[id].arguments) {
        used[argument] = used[argument] || used[id];
      }
    }
    return used;
  }

  void place_all(Task whole, Sizes strides) {
    const TermId id = whole.term;
    Stored stored{whole.buffer, std::move(strides)};
    for (std::deque<Task> pending{std::move(whole)}; !pending.empty(); pending.pop_front()) {
      const Task& task = pending.front();
      try {
        LoopWriter(formula_, stored_, std::numeric_limits<int>::max(), task.extents).add(task);
        stored.last_loop = std::max(stored.last_loop, place(task));
      } catch (const AxisChange& change) {
        std::ranges::move(task.changed(change), std::back_inserter(pending));
      }
      if (tasks_ + pending.size() > kMaxTasks) throw Unfusable("it has too many parts");
    }
    // Later loops read an output back if that saves more than a load of an input.
    if (formula_.terms[id].kind != Term::Kind::kInput) stored_.emplace(id, std::move(stored));
  }

  int place(const Task& task) {
    ++tasks_;
    for (auto number = static_cast<int>(nests_.size()); number-- > 0;) {
      if (std::optional<Nest> joined = join(nests_[number], task, number)) {
        nests_[number] = std::move(*joined);
        return number;
      }
    }
    nests_.push_back({{task}, task.nesting(), task.columns});
    return static_cast<int>(nests_.size()) - 1;
  }

  [[nodiscard]] std::optional<Nest> join(const Nest& nest, Task task, int number) const {
    const Size points = *nest.nesting.rbegin();
    const Size size = element_count(task.extents);
    const bool is_per_row =
        task.kind == Task::Kind::kElement && nest.columns > 1 && size == points / nest.columns;
    if (size != points && !is_per_row) return {};
    if (task.columns != 0 && nest.columns != 0 && task.columns != nest.columns) return {};
    try {
      if (is_per_row) task = task.per_row(nest.columns);
      Nest joined = nest;
      joined.columns = larger(nest.columns, task.columns);
      joined.nesting.merge(task.nesting());
      if (!is_chain(joined.nesting)) return {};
      joined.tasks.push_back(std::move(task));
      write(joined, number);
      return joined;
    } catch (const NotReady&) {
      return {};
    } catch (const AxisChange&) {  // An output that a later loop would load is computed here.
      return {};
    } catch (const Unfusable&) {
      return {};
    }
  }

  LoopWriter write(const Nest& nest, int number) const {  // NOLINT(modernize-use-nodiscard)
    LoopWriter writer(formula_, stored_, number, extents_of(nest.nesting));
    for (const Task& task : nest.tasks) writer.add(task.refined(nest.nesting));
    return writer;
  }

  // From the last, so that a reduction is stored only if a later loop loads it.
  void write_loops() {
    const std::size_t first_scratch = program_.buffers.size() - program_.scratch.size();
    std::vector<bool> is_wanted(first_scratch, true);
    is_wanted.resize(program_.buffers.size());
    for (auto number = static_cast<int>(nests_.size()); number-- > 0;) {
      Loop loop = write(nests_[number], number).finish(nests_[number].columns, is_wanted);
      for (const Instruction& instruction : loop.instructions) {
        if (instruction.kind == Instruction::Kind::kLoad)
          is_wanted[instruction.access.buffer] = true;
      }
      if (!loop.stores.empty()) program_.loops.push_back(std::move(loop));
    }
    std::ranges::reverse(program_.loops);
    for (std::size_t i = 0; i < program_.scratch.size(); ++i) {
      if (!is_wanted[first_scratch + i]) program_.scratch[i] = 0;
    }
  }

  const Formula& formula_;
  LoopProgram program_;
  std::vector<Nest> nests_;
  std::unordered_map<TermId, Stored> stored_;
  std::size_t tasks_ = 0;
};

}  // namespace

LoopProgram lower_to_loops(const Formula& formula) {
  return LoopLowering(formula).run();
}

}  // namespace lowtide::fusion
