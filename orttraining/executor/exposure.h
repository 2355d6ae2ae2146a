#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/schedule/program.h"
#include "orttraining/executor/checksums.h"
#include "orttraining/executor/executable.h"

namespace lowtide {

using Stash = std::unordered_map<SlotId, c10::IValue>;

// Looks after the storages of one call that backward reads and that the caller can reach.
//
// Where eager's backward reads a storage too, a change to it has eager's effect. Where only
// recomputation does, the old values are kept if that is cheap. Any other change is an error.
class Exposure {
 public:
  // Puts copies into the stash and among the outputs. `read_ahead` are the tensors of the
  // program's list. Without `may_copy_lazily`, an output is copied at once and not on a write.
  Exposure(const std::shared_ptr<const Executable>& executable, const Program& program,
           const Bindings& symbols, const std::vector<at::Tensor>& read_ahead, bool may_copy_lazily,
           Stash& stash, std::vector<at::Tensor>& outputs);

  // These throw Error, with the tensor's name.
  void check_version(SlotId storage) const;
  void check_contents(bool may_wait) const;

  // What backward should read in the place of a stashed value.
  [[nodiscard]] c10::IValue current(SlotId slot, const c10::IValue& stashed) const;
  // The stashed storages whose memory the caller still shares. Holding them keeps backward from
  // writing over them, which would copy them.
  [[nodiscard]] std::vector<c10::Storage> shared(const Stash& stash) const;
  void release();

 private:
  struct Watch {
    c10::VariableVersion counter;
    std::uint32_t version = 0;
    ValueId value = kNone;
    bool saved_by_eager = false;

    [[nodiscard]] bool has_changed() const { return counter.current_version() != version; }
  };

  bool copy_on_write(SlotId slot, const at::Tensor& stashed, std::vector<at::Tensor>& outputs);

  const Graph& graph_;
  std::unordered_map<SlotId, Watch> watches_;
  // Copied buffers that eager would read. The copy stands in once a later call has updated one.
  std::unordered_map<SlotId, std::pair<at::Tensor, Watch>> buffers_;
  std::unordered_map<SlotId, c10::weak_intrusive_ptr<c10::StorageImpl>> twins_;  // The caller's.
  std::optional<Checksums> checksums_;
};

// What a call holds beyond its schedule if it may not copy lazily.
Bytes copied_output_bytes(const Graph& graph, const Program& program, const Bindings& symbols);

// The message for a storage whose old values backward needs.
std::string changed_since_forward(const Graph& graph, ValueId value);

// A storage as the user knows it: an input's label, or the op that gave it.
std::string storage_name(const Graph& graph, ValueId value);

}  // namespace lowtide
