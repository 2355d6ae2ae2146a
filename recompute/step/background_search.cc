#include "recompute/step/background_search.h"

#include <unistd.h>

#include <atomic>
#include <thread>
#include <utility>

#include "core/error.h"

namespace lowtide {
namespace {

// Python need not destroy a wrapper when it exits, and a search must not outlive the static tables
// that it reads. This object is made after them, and so is destroyed first.
struct RunningSearches {
  ~RunningSearches() {
    is_exiting = true;
    // A forked child has the count, but none of the threads.
    while (count > 0 && process == getpid()) std::this_thread::yield();
  }

  std::atomic<int> count = 0;
  std::atomic<bool> is_exiting = false;
  pid_t process = getpid();
};

RunningSearches& running_searches() {
  static RunningSearches searches;
  return searches;
}

}  // namespace

struct BackgroundSearch::State {
  std::atomic<bool> is_cancelled = false, is_done = false;
  std::optional<PlannedCall> result;
};

BackgroundSearch::BackgroundSearch(Search search) : state_(std::make_shared<State>()) {
  RunningSearches& all = running_searches();
  // The count falls when the thread's function object goes, even if the thread never started.
  ++all.count;
  std::shared_ptr<void> counted(nullptr, [&all](void* /*none*/) { --all.count; });
  std::thread([&all, state = state_, search = std::move(search), counted = std::move(counted)] {
    try {
      state->result = search([&] {
        if (state->is_cancelled || all.is_exiting) throw Error("the search was cancelled");
      });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the step has a schedule.
    }
    state->is_done = true;
  }).detach();
}

BackgroundSearch::~BackgroundSearch() {
  state_->is_cancelled = true;
}

bool BackgroundSearch::is_done() const {
  return state_->is_done;
}

std::optional<PlannedCall> BackgroundSearch::result() const {
  return state_->result;
}

}  // namespace lowtide
