#pragma once

#include <list>
#include <memory>
#include <vector>

#include "recompute/segments/step_trace.h"
#include "recompute/step/step_planner.h"

namespace lowtide {

// The ways to run one graph as a segment. They are searched for once, serve every layer that shares
// the graph, and are only simulated again at other sizes.
class SegmentMenu {
 public:
  struct Offer {
    SegmentOptions options;
    std::vector<PlannedCall> calls;  // By option.
  };

  // `planner` must outlive this.
  explicit SegmentMenu(StepPlanner& planner) : planner_(planner) {}

  // Without `is_complete`, the first option may be the only one. Measuring takes no more than
  // `request.room`, or than the segment must take in any case.
  std::shared_ptr<const Offer> offer(Request request, bool is_complete, CostSource& source);
  // The costs have changed.
  void outdate() { offers_.clear(); }

 private:
  struct Known {
    PlanCache::Key key;
    Bytes room = 0;
    std::shared_ptr<const Offer> offer;
  };

  void search(Request request, CostSource& source);
  [[nodiscard]] Footprint footprint(const PlannedCall& call, const Request& request) const;

  StepPlanner& planner_;
  std::vector<PlannedCall> schedules_;  // The smallest first.
  // What those were searched for.
  Request searched_;
  Bytes searched_peak_ = 0;
  std::list<Known> offers_;  // The most recently used first.
};

// What to expect of a segment's outputs before a backward has been seen: each gets a gradient,
// unless a scalar such as a loss is computed from it.
Usage segment_usage(const Graph& graph);

}  // namespace lowtide
