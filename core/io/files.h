#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "core/error.h"
#include "core/ir/expr.h"

namespace lowtide {

// A file cannot be read or written.
class FileError : public Error {
 public:
  // `code` is an errno, or zero if `cause` says what is wrong.
  FileError(const std::filesystem::path& path, int code, std::string_view cause = {});

  [[nodiscard]] int code() const { return code_; }

 private:
  int code_;
};

// A regular file that is open for reading.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  [[nodiscard]] Bytes size() const { return size_; }
  // Throws unless the file has these bytes. Call it before making room for them.
  void check_range(Bytes offset, Bytes length) const;
  void read(Bytes offset, std::span<char> into) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
  Bytes size_ = 0;
};

// Takes the place of `path`, with its permissions, when it is committed, and leaves no trace
// otherwise.
class AtomicFile {
 public:
  static constexpr std::string_view kScratchPrefix = ".lowtide-";

  // What to do if `path` is a symbolic link. A path that the user named is followed. At one that
  // Lowtide chose, a link could lead to a file that the user never meant to change.
  enum class Link : std::uint8_t { kFollow, kReplace };

  explicit AtomicFile(std::filesystem::path path, Link link = Link::kFollow);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  [[nodiscard]] Bytes size() const { return size_; }
  void write(std::string_view bytes);
  // Waits until the disk has all that was written.
  void sync();
  void commit();

 private:
  std::filesystem::path path_;  // As it was given, for messages.
  std::filesystem::path target_, scratch_;
  int descriptor_ = -1;
  Bytes size_ = 0;
};

// Throws FileError for a file of more than `limit` bytes, without reading it.
std::string read_file(const std::filesystem::path& path, Bytes limit);

// Sixteen hexadecimal digits that notice damage. They are no defence against forgery.
std::string checksum(std::string_view bytes);

}  // namespace lowtide
