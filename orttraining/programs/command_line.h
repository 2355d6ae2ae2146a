#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"

namespace lowtide {

// The command line is wrong. The exit status is 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

struct Flag {
  const char* name;
  std::string_view value;  // What the help calls it. Empty if the flag takes none.
  std::string_view help;
  char letter = 0;
};

struct CommandLine {
  std::vector<std::string> positional;
  std::map<std::string, std::string> flags;

  [[nodiscard]] bool has(const std::string& name) const { return flags.contains(name); }
  [[nodiscard]] std::string text(const std::string& name) const;
  // The pieces between commas.
  [[nodiscard]] std::vector<std::string> list(const std::string& name) const;
  // These throw UsageError.
  [[nodiscard]] std::int64_t integer(const std::string& name, std::int64_t fallback,
                                     std::int64_t least, std::int64_t most) const;
  [[nodiscard]] double real(const std::string& name, double fallback) const;
};

struct Command {
  std::string_view name, usage, description;
  std::vector<Flag> flags;
  std::function<void(const CommandLine&)> run;
};

// Reads the arguments, answers --help and --version, and turns any error into a message and an exit
// status.
int run_command(const Command& command, std::span<char*> arguments);

// "1234567 bytes (1.18 MiB)"
std::string bytes_text(std::int64_t bytes);

}  // namespace lowtide
