#include "core/io/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <random>
#include <system_error>
#include <utility>

namespace lowtide {
namespace {

namespace fs = std::filesystem;

std::string hexadecimal(std::uint64_t number) {
  std::string digits(16, '0');
  for (char& digit : digits) {
    number = std::rotl(number, 4);
    digit = "0123456789abcdef"[number & 15];
  }
  return digits;
}

// Unlike fs::canonical, this also follows a link to a file that does not exist yet.
fs::path behind_links(const fs::path& path) {
  constexpr int kMaxLinks = 40;  // Linux's own limit.
  fs::path target = path;
  for (int i = 0; i <= kMaxLinks; ++i) {
    std::error_code not_a_link;
    const fs::path next = fs::read_symlink(target, not_a_link);
    if (not_a_link) return target;
    target = target.parent_path() / next;
  }
  throw FileError(path, ELOOP);
}

}  // namespace

FileError::FileError(const fs::path& path, int code, std::string_view cause)
    : Error(concat(path.string(), ": ",
                   code == 0 ? std::string(cause) : std::generic_category().message(code))),
      code_(code) {}

// Without O_NONBLOCK, opening a pipe would wait for a writer.
InputFile::InputFile(fs::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) throw FileError(path_, errno);
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    throw FileError(path_, S_ISDIR(status.st_mode) ? EISDIR : 0, "it is not a regular file");
  }
  size_ = status.st_size;
}

InputFile::~InputFile() {
  close(descriptor_);
}

void InputFile::check_range(Bytes offset, Bytes length) const {
  if (offset >= 0 && length >= 0 && offset <= size_ && length <= size_ - offset) return;
  throw FileError(path_, 0,
                  concat("the file is cut short: it has ", size_, " bytes, and ", length,
                         " are expected from byte ", offset));
}

void InputFile::read(Bytes offset, std::span<char> into) const {
  check_range(offset, std::ssize(into));
  while (!into.empty()) {
    const ssize_t count = pread(descriptor_, into.data(), into.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) throw FileError(path_, count < 0 ? errno : 0, "it shrank while it was read");
    into = into.subspan(count);
    offset += count;
  }
}

AtomicFile::AtomicFile(fs::path path, Link link)
    : path_(std::move(path)), target_(link == Link::kFollow ? behind_links(path_) : path_) {
  struct stat status{};
  const bool exists = stat(path_.c_str(), &status) == 0;
  if (exists && !S_ISREG(status.st_mode)) {
    throw FileError(path_, S_ISDIR(status.st_mode) ? EISDIR : 0, "it is not a regular file");
  }
  std::random_device random;
  const std::string unique = hexadecimal((std::uint64_t{random()} << 32) | random());
  scratch_ = target_.parent_path() / concat(kScratchPrefix, unique, ".tmp");
  descriptor_ = open(scratch_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) throw FileError(path_, errno);
  if (exists) fchmod(descriptor_, status.st_mode & 0777);
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!scratch_.empty()) unlink(scratch_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw FileError(path_, errno);
    bytes.remove_prefix(count);
    size_ += count;
  }
}

void AtomicFile::sync() {
  if (fsync(descriptor_) != 0 && errno != EINVAL) throw FileError(path_, errno);
}

void AtomicFile::commit() {
  if (close(std::exchange(descriptor_, -1)) != 0 ||
      rename(scratch_.c_str(), target_.c_str()) != 0) {
    throw FileError(path_, errno);
  }
  scratch_.clear();
}

std::string read_file(const fs::path& path, Bytes limit) {
  const InputFile file(path);
  if (file.size() > limit) {
    throw FileError(path, 0, concat("the file is larger than ", limit >> 20, " MiB"));
  }
  std::string bytes(file.size(), '\0');
  file.read(0, bytes);
  return bytes;
}

std::string checksum(std::string_view bytes) {
  static_assert(std::endian::native == std::endian::little, "stored formats are little-endian");
  // Each step is one-to-one in the state and in the word, so no change within a word goes unseen.
  const auto mix = [](std::uint64_t state, std::uint64_t word) {
    state = (state ^ word) * 0x9E3779B97F4A7C15;
    return state ^ (state >> 29);
  };
  std::uint64_t state = mix(1, bytes.size());
  std::uint64_t word = 0;
  for (; bytes.size() >= sizeof word; bytes.remove_prefix(sizeof word)) {
    std::memcpy(&word, bytes.data(), sizeof word);
    state = mix(state, word);
  }
  word = 0;
  std::ranges::copy(bytes, reinterpret_cast<char*>(&word));
  return hexadecimal(mix(mix(state, word), 0));
}

}  // namespace lowtide
