#pragma once

#include <memory>
#include <unordered_map>

#include "core/schedule/program.h"
#include "orttraining/executor/executable.h"
#include "orttraining/offload/offloader.h"

namespace lowtide {

// One call's share of pinned memory, with a place for each activation that it offloads. The memory
// goes back once neither this nor any of those places is held.
class HostBlock {
 public:
  // If there is no such memory, it ends offload and throws AllocationError.
  HostBlock(std::shared_ptr<Offloader> offloader, const Executable& executable,
            const Program& program, const Bindings& symbols);

  // Null if the storage has turned out larger than planned, and there is no more memory.
  [[nodiscard]] std::shared_ptr<void> place_for(SlotId slot, Bytes bytes) const;

 private:
  struct Place {
    Bytes offset = 0, bytes = 0;
  };

  std::shared_ptr<Offloader> offloader_;
  Offloader::Lane lane_;
  std::unordered_map<SlotId, Place> places_;
  BlockCache::Loan block_;
};

}  // namespace lowtide
