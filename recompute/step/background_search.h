#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "recompute/step/planned_call.h"

namespace lowtide {

// One search on a thread of its own, which nothing ever waits for. Destroying this cancels it.
class BackgroundSearch {
 public:
  // It must own all that it reads, and call its argument often: that throws once it is cancelled.
  using Search = std::function<PlannedCall(const std::function<void()>& poll)>;

  explicit BackgroundSearch(Search search);
  ~BackgroundSearch();
  BackgroundSearch(const BackgroundSearch&) = delete;
  BackgroundSearch& operator=(const BackgroundSearch&) = delete;

  [[nodiscard]] bool is_done() const;
  // Once it is done. Nothing if it failed.
  [[nodiscard]] std::optional<PlannedCall> result() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace lowtide
