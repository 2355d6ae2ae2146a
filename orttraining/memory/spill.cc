#include "orttraining/memory/spill.h"

#include <vector>

#include "orttraining/executor/kernel_scope.h"
#include "orttraining/executor/tensors.h"

namespace lowtide {

Bytes Spill::evict(std::span<const c10::IValue> holders, std::size_t candidates, c10::Device device,
                   double share, Bytes host_bytes) {
  const KernelScope scope;
  // A storage that is listed here has one more holder, so it is not listed twice.
  std::vector<c10::Storage> storages;
  double total = 0;
  for (const c10::IValue& holder : holders.first(candidates)) {
    if (!holder.isTensor() || !is_plain(holder.toTensor(), device)) continue;
    if (!only_held_by(holders, holder.toTensor())) continue;
    total += static_cast<double>(storages.emplace_back(holder.toTensor().storage()).nbytes());
  }
  Bytes taken = 0;
  for (c10::Storage& storage : storages) {
    const auto bytes = static_cast<Bytes>(storage.nbytes());
    if (static_cast<double>(taken) >= share * total) break;
    if (taken + bytes > host_bytes) continue;
    evicted_[storage.unsafeGetStorageImpl()] = {storage, bytes_of(storage).cpu()};
    storage.set_data_ptr_noswap(c10::DataPtr(nullptr, device));
    taken += bytes;
  }
  return taken;
}

void Spill::restore(const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().has_storage()) return;
  const auto found = evicted_.find(value.toTensor().storage().unsafeGetStorageImpl());
  if (found == evicted_.end()) return;
  const KernelScope scope;
  const auto& [storage, on_host] = found->second;
  const c10::Storage back = on_host.to(storage.device()).storage();
  storage.set_data_ptr_noswap(back.set_data_ptr({}));
  evicted_.erase(found);
}

}  // namespace lowtide
