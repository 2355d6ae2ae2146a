#include "orttraining/memory/reserved_cap.h"

#include <algorithm>
#include <mutex>
#include <set>
#include <unordered_map>

#include "orttraining/memory/cuda_pool.h"

namespace lowtide {
namespace {

struct Card {
  double bytes = 0;
  double own = 1, applied = 1;  // The user's fraction, and the one that was last set here.
  std::multiset<Bytes> caps;
};

struct Cards {
  std::mutex mutex;
  std::unordered_map<c10::Device, Card> by_device;
};

Cards& cards() {
  static auto* const all = new Cards;  // A backward pass may be freed as the process exits.
  return *all;
}

// It needs the lock.
Card& card_of(c10::Device device) {
  Card& card = cards().by_device[device];
  if (card.bytes == 0) card.bytes = static_cast<double>(card_bytes(device));
  if (const double now = allowed_fraction(device); card.caps.empty() || now != card.applied) {
    card.own = card.applied = now;
  }
  return card;
}

void apply(c10::Device device, Card& card) {
  const double capped =
      card.caps.empty() ? 1 : static_cast<double>(*card.caps.rbegin()) / card.bytes;
  set_allowed_fraction(device, std::clamp(capped, 0.0, card.own));
  card.applied = allowed_fraction(device);
}

}  // namespace

ReservedCap::ReservedCap(c10::Device device, Bytes bytes) : device_(device), bytes_(bytes) {
  const std::scoped_lock lock(cards().mutex);
  Card& card = card_of(device);
  card.caps.insert(bytes);
  apply(device, card);
}

ReservedCap::~ReservedCap() {
  const std::scoped_lock lock(cards().mutex);
  try {
    Card& card = card_of(device_);
    card.caps.extract(bytes_);
    apply(device_, card);
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device has failed.
  }
}

Bytes ReservedCap::uncapped_bytes(c10::Device device) {
  const std::scoped_lock lock(cards().mutex);
  const Card& card = card_of(device);
  return card.own < 1 ? static_cast<Bytes>(card.own * card.bytes) : INT64_MAX;
}

}  // namespace lowtide
