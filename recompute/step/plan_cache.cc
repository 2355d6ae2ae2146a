#include "recompute/step/plan_cache.h"

#include <algorithm>
#include <set>
#include <utility>

namespace lowtide {

PlanCache::Entry* PlanCache::find(const Key& key) {
  const auto found = std::ranges::find(entries_, key, &Entry::key);
  if (found == entries_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found);
  return &entries_.front();
}

const PlanCache::Entry& PlanCache::insert(Entry entry) {
  std::erase_if(entries_, [&](const Entry& known) { return known.key == entry.key; });
  entries_.push_front(std::move(entry));
  if (entries_.size() > kMaxCalls) entries_.pop_back();
  if (const std::vector<const Entry*> all = schedules(); all.size() > kMaxSchedules) {
    const std::shared_ptr<const LoweredPlan> oldest = all.back()->call.plan;
    std::erase_if(entries_, [&](const Entry& known) { return known.call.plan == oldest; });
  }
  return entries_.front();
}

bool PlanCache::has_sizes(const SizeKey& sizes) const {
  return std::ranges::any_of(entries_,
                             [&](const Entry& known) { return known.key.sizes == sizes; });
}

std::vector<const PlanCache::Entry*> PlanCache::schedules() const {
  std::vector<const Entry*> found;
  std::set<const LoweredPlan*> seen;
  for (const Entry& known : entries_) {
    if (seen.insert(known.call.plan.get()).second) found.push_back(&known);
  }
  return found;
}

void PlanCache::outdate() {
  for (Entry& known : entries_) known.is_current = false;
}

}  // namespace lowtide
