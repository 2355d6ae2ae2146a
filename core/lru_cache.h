#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <utility>

namespace lowtide {

// Keeps the `capacity` entries that were used last. It has no lock of its own.
template <typename Key, typename Value>
class LruCache {
 public:
  explicit LruCache(std::size_t capacity) : capacity_(capacity) {}
  LruCache(const LruCache&) = delete;
  LruCache& operator=(const LruCache&) = delete;

  // Null if there is none.
  Value* find(const Key& key) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    order_.splice(order_.begin(), order_, found->second.place);
    return &found->second.value;
  }

  Value& put(Key key, Value value) {
    if (Value* known = find(key)) return *known = std::move(value);
    if (entries_.size() == capacity_) {
      entries_.erase(entries_.find(*order_.back()));
      order_.pop_back();
    }
    const auto at = entries_.emplace(std::move(key), Entry{std::move(value), {}}).first;
    at->second.place = order_.insert(order_.begin(), &at->first);
    return at->second.value;
  }

 private:
  struct Entry {
    Value value;
    typename std::list<const Key*>::iterator place;
  };

  std::size_t capacity_;
  std::map<Key, Entry> entries_;
  std::list<const Key*> order_;  // The latest first.
};

}  // namespace lowtide
