#include "core/io/disk_cache.h"

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

#include "core/io/files.h"

namespace lowtide {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExtension = ".lowtide";
constexpr std::size_t kChecksumBytes = 16;
// A scratch file of this age was left by a process that died.
constexpr std::chrono::hours kAbandoned{24};

// Small files take a whole block.
Bytes disk_bytes(std::uintmax_t size) {
  return static_cast<Bytes>((size + 4095) / 4096 * 4096);
}

}  // namespace

DiskCache::DiskCache(fs::path folder, std::string context, Bytes capacity)
    : folder_(std::move(folder)), context_(std::move(context)), capacity_(capacity) {}

// An entry is this head, the checksum of its contents, and those.
std::string DiskCache::head_of(std::string_view kind, std::string_view key) const {
  return concat("lowtide-cache 1 ", kind, ' ', std::to_string(context_.size()), ' ',
                std::to_string(key.size()), '\n', context_, '\n', key, '\n');
}

fs::path DiskCache::path_of(std::string_view kind, std::string_view head) const {
  return folder_ / concat(kind, '-', checksum(head), kExtension);
}

std::optional<std::string> DiskCache::get(std::string_view kind, std::string_view key) const {
  const std::string head = head_of(kind, key);
  const fs::path path = path_of(kind, head);
  std::string entry;
  try {
    entry = read_file(path, capacity_);
  } catch (const FileError&) {
    entry.clear();
  }
  const std::size_t start = head.size() + kChecksumBytes;
  if (entry.size() < start || !entry.starts_with(head) ||
      entry.substr(head.size(), kChecksumBytes) !=
          checksum(std::string_view(entry).substr(start))) {
    ++misses_;
    return std::nullopt;
  }
  ++hits_;
  std::error_code read_only;
  fs::last_write_time(path, fs::file_time_type::clock::now(), read_only);
  return entry.substr(start);
}

void DiskCache::put(std::string_view kind, std::string_view key, std::string_view bytes) const {
  const std::string head = head_of(kind, key);
  const Bytes size = disk_bytes(head.size() + kChecksumBytes + bytes.size());
  if (size > capacity_) return;
  std::error_code shown_by_the_write;
  fs::create_directories(folder_, shown_by_the_write);
  try {
    // It is not synced: what a power cut leaves fails the checksum.
    AtomicFile file(path_of(kind, head), AtomicFile::Link::kReplace);
    file.write(head + checksum(bytes));
    file.write(bytes);
    file.commit();
  } catch (const FileError&) {
    ++failed_writes_;
    return;
  }
  if (room_.fetch_sub(size) < size) evict();
}

void DiskCache::evict() const {
  struct Entry {
    fs::file_time_type used;
    Bytes size;
    fs::path path;
  };
  std::vector<Entry> entries;
  Bytes total = 0;
  std::error_code unlisted;
  std::error_code gone;  // Another process may be removing files too.
  for (fs::directory_iterator at(folder_, unlisted), end; !unlisted && at != end;
       at.increment(unlisted)) {
    const fs::path& path = at->path();
    const fs::file_time_type used = at->last_write_time(gone);
    const Bytes size = gone ? 0 : disk_bytes(at->file_size(gone));
    if (gone) continue;
    if (path.extension() == kExtension) {
      entries.push_back({used, size, path});
      total += size;
    } else if (path.filename().string().starts_with(AtomicFile::kScratchPrefix) &&
               path.extension() == ".tmp" && used < fs::file_time_type::clock::now() - kAbandoned) {
      fs::remove(path, gone);
    }
  }
  std::ranges::sort(entries, {}, &Entry::used);
  for (auto oldest = entries.begin(); total > capacity_; ++oldest) {
    fs::remove(oldest->path, gone);
    total -= oldest->size;
  }
  // Other processes fill the folder too, so this one takes only a share of what is left.
  room_ = (capacity_ - total) / 16;
}

}  // namespace lowtide
