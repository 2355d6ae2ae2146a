#include "orttraining/offload/host_block.h"

#include <algorithm>
#include <utility>

namespace lowtide {

HostBlock::HostBlock(std::shared_ptr<Offloader> offloader, const Executable& executable,
                     const Program& program, const Bindings& symbols)
    : offloader_(std::move(offloader)) {
  const Bindings sizes = complete_bindings(executable.graph, symbols);
  Bytes requested = 0;
  Bytes end = 0;
  for (const SlotTransfer& transfer : program.transfers) {
    const Slot& slot = program.slots[transfer.slot];
    const Bytes bytes =
        std::max<Bytes>(executable.graph.values[slot.value].bytes.evaluate_integer(sizes), 0);
    if (slot.step == kNone || !places_.try_emplace(transfer.slot, end, bytes).second) continue;
    requested += bytes;
    end += (bytes + kHostAlignment - 1) / kHostAlignment * kHostAlignment;
  }
  if (places_.empty()) return;
  try {
    lane_ = offloader_->lane(executable.planned);
    block_ = lane_.blocks->borrow(end);
  } catch (const AllocationError& error) {
    offloader_->give_up(error.what());
    throw;
  }
  lane_.engine->join_directions();
  offloader_->count({.requested = requested, .allocated = block_.bytes});
}

std::shared_ptr<void> HostBlock::place_for(SlotId slot, Bytes bytes) const {
  const Place place = places_.at(slot);
  if (bytes <= place.bytes) return {block_.data, block_.data.get() + place.offset};
  // A size that depends on data has passed its guess, or a kernel has padded its result.
  try {
    BucketPool::Block passing = lane_.pool->allocate(bytes);
    lane_.engine->join_directions();
    offloader_->count({.requested = bytes, .allocated = passing.get_deleter().bytes});
    return passing;
  } catch (const AllocationError& error) {
    offloader_->give_up(error.what());
    return nullptr;
  }
}

}  // namespace lowtide
