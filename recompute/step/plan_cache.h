#pragma once

#include <list>
#include <vector>

#include "recompute/step/planned_call.h"
#include "recompute/step/variant_set.h"

namespace lowtide {

// The calls that one graph has been planned for. It holds a bounded number of them, and a smaller
// number of distinct schedules.
class PlanCache {
 public:
  static constexpr std::size_t kMaxCalls = 256;
  static constexpr std::size_t kMaxSchedules = 32;

  struct Key {
    SizeKey sizes;
    Usage usage;
    std::vector<bool> built;
    Goal goal;
    bool operator==(const Key&) const = default;
  };

  // A request, and the peak that the whole graph has for it with nothing recomputed.
  struct Origin {
    Key key;
    Bytes keeping_peak = 0;
  };

  struct Entry {
    Key key;
    PlannedCall call;
    Origin origin;           // What its schedule was searched for.
    bool is_current = true;  // Nothing has been measured since its peak was computed.
    int uses = 0;
  };

  // Null if there is none. It becomes the most recently used.
  Entry* find(const Key& key);
  // Takes the place of an entry with the same key.
  const Entry& insert(Entry entry);
  [[nodiscard]] bool has_sizes(const SizeKey& sizes) const;
  [[nodiscard]] const std::list<Entry>& entries() const { return entries_; }
  // One entry for each schedule, the most recently used first.
  [[nodiscard]] std::vector<const Entry*> schedules() const;
  void outdate();

 private:
  std::list<Entry> entries_;  // The most recently used first.
};

}  // namespace lowtide
