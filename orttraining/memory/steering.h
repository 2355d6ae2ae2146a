#pragma once

#include <ATen/core/ivalue.h>

#include <map>
#include <span>

#include "orttraining/memory/arena.h"
#include "orttraining/profiler/placeholders.h"

namespace lowtide {

// Makes the kernels of one pass allocate where the call's layout says. PyTorch's allocator takes
// the smallest hole that fits, so all of the pool but a kernel's windows is filled with
// placeholders. Every tensor stays an ordinary block: where the layout cannot be followed, only
// memory is at stake.
class Steering {
 public:
  explicit Steering(ArenaLease lease) : lease_(std::move(lease)) {}
  Steering(const Steering&) = delete;
  Steering& operator=(const Steering&) = delete;
  ~Steering() { pause(); }

  void before_step(int step);
  void before_fetch(int transfer);
  // For a kernel that cannot be tried again. Throws if even a small block finds no room.
  void secure_room(bool is_workspace_known);
  // Moves those of the step's results that a temporary has kept out of their windows.
  void after_step(int step, std::span<const SlotId> fills, std::span<c10::IValue> slots);

  // Call before control leaves the runtime. It frees the placeholders, and lets others use the
  // pool.
  void pause();
  // The rest of the pass allocates as PyTorch does, which borrows from the pool when it must.
  void abandon();

 private:
  bool claim();
  void enter(const ArenaSite* site);
  // False if a tensor is in the way.
  bool open(std::span<const Window> windows);
  void fill_holes();
  bool carve(ByteRange window);

  ArenaLease lease_;
  bool has_claim_ = false;
  bool has_emptied_cache_ = false;
  std::map<Bytes, profiler::Placeholder> placeholders_;  // By address.
};

}  // namespace lowtide
