#include "core/fusion/task.h"

#include <algorithm>
#include <utility>

namespace lowtide::fusion {
namespace {

void check_axes(std::size_t count) {
  if (count > kMaxAxes) throw Unfusable("a loop has too many axes");
}

// One axis for each of `order`'s dimensions.
void walk(Task& task, const Sizes& shape, const std::vector<int>& order) {
  check_axes(order.size());
  task.index.resize(shape.size());
  for (const int d : order) {
    task.index[d].steps[task.extents.size()] = 1;
    task.extents.push_back(shape[d]);
  }
}

template <typename Change>
void for_each_position(Task& task, const Change& change) {
  std::ranges::for_each(task.index, change);
  change(task.target);
}

}  // namespace

bool is_chain(const Nesting& nesting) {
  return std::ranges::adjacent_find(nesting, [](auto a, auto b) { return b % a != 0; }) ==
         nesting.end();
}

Sizes extents_of(const Nesting& nesting) {
  Sizes extents;
  for (auto at = nesting.rbegin(); *at > 1; ++at) extents.push_back(*at / *std::next(at));
  return extents;
}

Nesting Task::nesting() const {
  Nesting sizes{1};
  for (auto at = extents.rbegin(); at != extents.rend(); ++at) sizes.insert(*sizes.rbegin() * *at);
  return sizes;
}

Task Task::refined(const Nesting& finer) const {
  Task result = *this;
  result.extents = extents_of(finer);
  check_axes(result.extents.size());
  const Sizes before = dense_strides(extents);
  const Sizes after = dense_strides(result.extents);
  for_each_position(result, [&](Affine& position) {
    const auto steps = std::exchange(position.steps, {});
    std::size_t old = 0;
    for (std::size_t a = 0; a < after.size(); ++a) {
      while (before[old] > after[a] || extents[old] == 1) ++old;
      position.steps[a] = steps[old] * (after[a] / before[old]);
    }
  });
  return result;
}

Task Task::per_row(Size row_length) const {
  Task result = *this;
  result.kind = Kind::kRow;
  result.extents.push_back(row_length);
  check_axes(result.extents.size());
  return result;
}

std::vector<Task> Task::changed(const AxisChange& change) const {
  const Size inner = dense_strides(extents)[change.axis];
  if (change.kind == AxisChange::Kind::kFactor) {
    Nesting finer = nesting();
    finer.insert(inner * change.at);
    return {refined(finer)};
  }
  if (kind != Kind::kElement && target.steps[change.axis] == 0) {
    throw Unfusable("a reduction runs across the parts of a concatenation");
  }
  std::vector<Task> parts(2, *this);
  parts[0].extents[change.axis] = change.at;
  parts[1].extents[change.axis] -= change.at;
  for_each_position(parts[1], [&](Affine& p) { p.offset += p.steps[change.axis] * change.at; });
  for (Task& part : parts) {
    if (inner < columns) part.columns = columns / extents[change.axis] * part.extents[change.axis];
    part = part.refined(part.nesting());  // Drops an axis of one.
  }
  return parts;
}

Task output_task(TermId term, const Layout& layout, int buffer) {
  Task task{.term = term, .source = term, .buffer = buffer};
  walk(task, layout.shape, memory_order(layout.shape, layout.strides));
  task.target = flatten(task.index, layout.strides);
  return task;
}

Task reduction_task(const Formula& formula, TermId term, int buffer) {
  const Term& reduction = formula.terms[term];
  Task task{.term = term, .source = reduction.arguments.front(), .buffer = buffer, .columns = 1};
  const Sizes& shape = formula.terms[task.source].shape;
  std::vector<int> order = memory_order(shape, reduction.strides);
  const auto is_reduced = [&](int d) { return reduction.shape[d] == 1; };
  // The dimension that is innermost in memory stays so, where it can.
  const bool down_columns = reduction.fn == Fn::kAdd && !is_reduced(order.back());
  task.kind = down_columns ? Task::Kind::kColumnSum : Task::Kind::kRowReduce;
  for (const int d :
       std::ranges::stable_partition(order, [&](int d) { return is_reduced(d) == down_columns; })) {
    task.columns *= shape[d];
  }
  walk(task, shape, order);
  task.target =
      flatten(through_broadcast(task.index, reduction.shape), dense_strides(reduction.shape));
  return task;
}

}  // namespace lowtide::fusion
