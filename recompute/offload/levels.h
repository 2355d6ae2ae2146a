#pragma once

#include <cstddef>
#include <vector>

#include "core/ir/expr.h"

namespace lowtide {

// The memory that is in use at each of a row of moments. All ranges leave out their end.
class Levels {
 public:
  explicit Levels(std::vector<Bytes> levels = {});

  [[nodiscard]] Bytes at(std::size_t moment) const {
    return own_[moment] + shared_[moment / kBlock];
  }
  [[nodiscard]] Bytes highest(std::size_t begin, std::size_t end) const;  // Zero if it is empty.
  [[nodiscard]] Bytes peak() const { return highest(0, own_.size()); }
  void add(std::size_t begin, std::size_t end, Bytes bytes);

 private:
  static constexpr std::size_t kBlock = 64;

  void update_top(std::size_t block);

  std::vector<Bytes> own_;           // By moment.
  std::vector<Bytes> shared_, top_;  // By block: what all of it has beyond, and its highest `own_`.
};

}  // namespace lowtide
