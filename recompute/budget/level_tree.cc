#include "recompute/budget/level_tree.h"

#include <algorithm>

namespace lowtide::budget {
namespace {

LevelTree::Span join(const LevelTree::Span& left, const LevelTree::Span& right) {
  return {left.net + right.net, std::max(left.top, left.net + right.top)};
}

}  // namespace

LevelTree::LevelTree(int slots) : slots_(slots), spans_(2 * std::size_t(slots)), is_stale_(slots) {}

void LevelTree::set(int slot, Span span) {
  Span& leaf = spans_[slots_ + slot];
  if (leaf.net == span.net && leaf.top == span.top) return;
  leaf = span;
  const int parent = (slots_ + slot) / 2;
  if (is_stale_[parent] == 0) stale_.push_back(parent);
  is_stale_[parent] = 1;
}

void LevelTree::settle() {
  // All stale nodes are at one depth. Each pass replaces them by their parents.
  while (!stale_.empty()) {
    std::size_t parents = 0;
    for (const int node : stale_) {
      is_stale_[node] = 0;
      const int left = 2 * node;
      spans_[node] = join(spans_[left], spans_[left + 1]);
      const int parent = node / 2;
      if (parent == 0 || is_stale_[parent] != 0) continue;
      is_stale_[parent] = 1;
      stale_[parents++] = parent;
    }
    stale_.resize(parents);
  }
}

int LevelTree::peak_slot() const {
  int node = 1;
  while (node < slots_) {
    const int left = 2 * node;
    node = spans_[left].top == spans_[node].top ? left : left + 1;
  }
  return node - slots_;
}

Bytes LevelTree::before(int slot) const {
  Bytes level = 0;
  for (int node = slots_ + slot; node > 1; node /= 2) level += (node & 1) * spans_[node - 1].net;
  return level;
}

Bytes LevelTree::highest(int first, int last) const {
  Span left;
  Span right;
  for (int low = slots_ + first, high = slots_ + last + 1; low < high; low /= 2, high /= 2) {
    if (low & 1) left = join(left, spans_[low++]);
    if (high & 1) right = join(spans_[--high], right);
  }
  return before(first) + join(left, right).top;
}

}  // namespace lowtide::budget
