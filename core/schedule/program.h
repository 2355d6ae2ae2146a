#pragma once

#include <cstddef>
#include <vector>

#include "core/ir/graph.h"
#include "core/schedule/schedule.h"

namespace lowtide {

// Holds the result of one run of one node, or an input. Written once.
using SlotId = int;

struct Slot {
  ValueId value = kNone;
  SlotId storage = kNone;  // The slot of the root: this one, unless the value is a view.
  int step = kNone;        // The step that fills it; kNone for an input.
  bool gradient = false;   // Depends on a tangent, so it is absent when no gradient reaches it.
};

struct Step {
  NodeId node = kNone;
  // One per operand, then the root of each write's target.
  std::vector<SlotId> reads;
  // One per result (kNone where the node has none), then one per write.
  std::vector<SlotId> fills;
  bool repeat = false;        // A recomputation. Never set on a view.
  bool saves_random = false;  // A later step replays this one's random numbers.
  // Positions in `reads` whose storage a pointwise result may take over.
  std::vector<int> reusable;
  // Positions in `reads` that a PythonOp's backward gets as a copy: it may overwrite its saved
  // tensors, and a later recomputation reads these.
  std::vector<int> shielded;
};

// A storage that backward reads and that the caller can reach: an input or a returned output.
struct Exposed {
  SlotId slot = kNone;
  // Eager reads it in backward too, so changing it before then is an error there as well.
  bool saved_by_eager = false;
  // See kSnapshotLimit. Set for a buffer, which a later call may update, and for an argument or
  // output that only recomputation reads.
  bool copied_if_small = false;
  bool feeds_recomputation = false;
};

// A Transfer, with a slot for its storage and steps for its positions.
struct SlotTransfer {
  SlotId slot = kNone;
  int store = kNone, release = kNone, fetch = kNone;
  int needed = kNone;  // The step that reads it next.
};

// A gradient on its way to the host. Its device memory is freed before the step `release`.
struct GradientSend {
  int step = kNone;  // That hands it over.
  int release = kNone;
};

// A schedule made explicit: what the runtime executes and the simulation measures.
// Slot i holds input i.
struct Program {
  std::vector<Slot> slots;
  std::vector<Step> steps;
  std::size_t backward_begin = 0;
  std::vector<SlotId> outputs;
  std::vector<Exposed> exposed;
  // Weights that chunked nodes read in forward. Gradients may be computed from them there, or
  // rows of a lazy output later, so they must be the same in backward.
  std::vector<SlotId> read_ahead;
  std::vector<SlotTransfer> transfers;  // In the order of their stores, as is the next.
  std::vector<GradientSend> sends;
};

// Up to this size, a storage is copied after the forward pass, so that the caller may change it as
// eager allows. orttraining/executor/exposure.h says what happens to the others.
inline constexpr Bytes kSnapshotLimit = Bytes{256} << 10;

// The positions among a node's operands whose storage its result may take over, once dead.
std::vector<int> reusable_operands(const Graph& graph, const Node& node);

// For a search, which lowers many schedules of one graph and knows them to be valid.
class Lowerer {
 public:
  explicit Lowerer(const Graph& graph);  // It must outlive this.
  [[nodiscard]] Program lower(const Schedule& schedule) const;

 private:
  class Run;

  const Graph& graph_;
  std::vector<bool> is_gradient_;               // By value.
  std::vector<std::vector<ValueId>> operands_;  // By node, as is the next.
  std::vector<std::vector<int>> reusable_;
};

// Verifies the schedule and lowers it.
Program lower(const Graph& graph, const Schedule& schedule);

// The steps that one backward call runs.
struct BackwardSelection {
  std::vector<bool> runs;  // By step.
  // By slot: a forward result that the gradients left out of this call would need in a later one.
  std::vector<bool> spared;
};

// `seeded` says, by output, whether the caller gives it a gradient. `wanted` says, by step, whether
// autograd asks for the gradient that the step hands over; empty means all.
BackwardSelection select_backward(const Graph& graph, const Program& program,
                                  const std::vector<bool>& seeded,
                                  const std::vector<bool>& wanted = {});

// By slot: the last of the selected steps that reads this storage, or kNone.
std::vector<int> last_reads(const Program& program, const BackwardSelection& selection);

}  // namespace lowtide
