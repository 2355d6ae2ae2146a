#pragma once

#include <atomic>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "core/ir/expr.h"

namespace lowtide {

// Keeps results between processes, in a folder that any number of them may use at once.
//
// An entry holds its whole key, so it is served for that key alone. One that is damaged counts as
// missing. Nothing here throws for a fault of the disk: the caller just does the work again.
class DiskCache {
 public:
  static constexpr Bytes kDefaultCapacity = Bytes{1} << 30;

  struct Counts {
    int hits = 0, misses = 0, failed_writes = 0;
  };

  // `context` joins every key: it describes the code and the hardware. Past `capacity`, the entries
  // that have gone unused for longest are removed. Other files in the folder are left alone.
  explicit DiskCache(std::filesystem::path folder, std::string context = "",
                     Bytes capacity = kDefaultCapacity);

  // `kind` is a short lower-case word, and `key` the full text of all that the entry depends on.
  [[nodiscard]] std::optional<std::string> get(std::string_view kind, std::string_view key) const;
  void put(std::string_view kind, std::string_view key, std::string_view bytes) const;

  [[nodiscard]] Counts counts() const { return {hits_, misses_, failed_writes_}; }

 private:
  [[nodiscard]] std::string head_of(std::string_view kind, std::string_view key) const;
  [[nodiscard]] std::filesystem::path path_of(std::string_view kind, std::string_view head) const;
  void evict() const;

  std::filesystem::path folder_;
  std::string context_;
  Bytes capacity_;
  mutable std::atomic<Bytes> room_ = 0;  // What may be written before the folder is measured again.
  mutable std::atomic<int> hits_ = 0, misses_ = 0, failed_writes_ = 0;
};

}  // namespace lowtide
