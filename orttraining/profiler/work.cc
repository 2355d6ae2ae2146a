#include "orttraining/profiler/work.h"

#include <pthread.h>

#include <deque>
#include <mutex>
#include <string>
#include <unordered_set>

namespace lowtide::profiler {
namespace {

struct Pool {
  std::mutex mutex;
  std::deque<std::string> texts;
  std::unordered_set<std::string_view> index;
};

// Never destroyed: tensors may be freed after static destructors have run.
Pool*& pool() {
  static Pool* current = [] {
    // Another thread may hold the lock at a fork. The child keeps the old texts and starts anew.
    pthread_atfork(nullptr, nullptr, [] { pool() = new Pool; });
    return new Pool;
  }();
  return current;
}

}  // namespace

std::string_view intern(std::string_view text) {
  Pool& all = *pool();
  const std::scoped_lock lock(all.mutex);
  const auto found = all.index.find(text);
  return found != all.index.end() ? *found : *all.index.insert(all.texts.emplace_back(text)).first;
}

Work& current_work() {
  thread_local Work work;
  return work;
}

}  // namespace lowtide::profiler
