#include "orttraining/programs/command_line.h"

#include <getopt.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <iomanip>
#include <iostream>

namespace lowtide {
namespace {

// getopt_long's codes for flags that have no letter begin here.
constexpr int kFirstCode = 256;

template <typename Number>
std::optional<Number> number_in(const std::string& text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number)
                                                                  : std::nullopt;
}

CommandLine parse(const std::vector<Flag>& flags, std::span<char*> arguments) {
  std::vector<option> options;
  std::string letters = ":";
  for (const Flag& flag : flags) {
    const int code = flag.letter != 0 ? flag.letter : kFirstCode + static_cast<int>(options.size());
    options.push_back(
        {flag.name, flag.value.empty() ? no_argument : required_argument, nullptr, code});
    if (flag.letter != 0) letters += concat(flag.letter, flag.value.empty() ? "" : ":");
  }
  options.push_back({});
  CommandLine line;
  while (true) {
    const int code = getopt_long(static_cast<int>(arguments.size()), arguments.data(),
                                 letters.c_str(), options.data(), nullptr);
    if (code == -1) break;
    if (code == ':') throw UsageError(concat(arguments[optind - 1], " needs a value"));
    if (code == '?') throw UsageError(concat("there is no option ", arguments[optind - 1]));
    const option& found = *std::ranges::find(options, code, &option::val);
    line.flags[found.name] = found.has_arg == no_argument ? "" : optarg;
  }
  line.positional.assign(arguments.begin() + optind, arguments.end());
  return line;
}

void print_help(const Command& command, const std::vector<Flag>& flags) {
  std::cout << "usage: " << command.name << ' ' << command.usage << "\n\n"
            << command.description << "\n\n";
  for (const Flag& flag : flags) {
    const std::string letter = flag.letter != 0 ? concat('-', flag.letter, ", ") : "";
    std::cout << "  " << std::left << std::setw(27)
              << concat(letter, "--", flag.name, ' ', flag.value) << flag.help << '\n';
  }
}

}  // namespace

std::string CommandLine::text(const std::string& name) const {
  return has(name) ? flags.at(name) : "";
}

std::vector<std::string> CommandLine::list(const std::string& name) const {
  std::vector<std::string> pieces;
  std::istringstream in(text(name));
  for (std::string piece; std::getline(in >> std::ws, piece, ',');) pieces.push_back(piece);
  return pieces;
}

std::int64_t CommandLine::integer(const std::string& name, std::int64_t fallback,
                                  std::int64_t least, std::int64_t most) const {
  if (!has(name)) return fallback;
  const auto number = number_in<std::int64_t>(text(name));
  if (number && *number >= least && *number <= most) return *number;
  throw UsageError(concat("--", name, " takes a whole number from ", least, " to ", most, ", not '",
                          text(name), "'"));
}

double CommandLine::real(const std::string& name, double fallback) const {
  if (!has(name)) return fallback;
  const auto number = number_in<double>(text(name));
  if (number && std::isfinite(*number)) return *number;
  throw UsageError(concat("--", name, " takes a number, not '", text(name), "'"));
}

int run_command(const Command& command, std::span<char*> arguments) {
  std::vector<Flag> flags = command.flags;
  flags.push_back({"version", "", "print the version"});
  flags.push_back({"help", "", "print this text", 'h'});
  try {
    const CommandLine line = parse(flags, arguments);
    if (line.has("help")) {
      print_help(command, flags);
    } else if (line.has("version")) {
      std::cout << command.name << " " LOWTIDE_VERSION "\n";
    } else {
      command.run(line);
    }
    if (!std::cout.flush()) throw Error("cannot write to the standard output");
    return 0;
  } catch (const UsageError& error) {
    std::cerr << command.name << ": " << error.what() << "\nusage: " << command.name << ' '
              << command.usage << '\n';
    return 2;
  } catch (const std::exception& error) {
    std::cerr << command.name << ": " << error.what() << '\n';
    return 1;
  }
}

std::string bytes_text(std::int64_t bytes) {
  return concat(bytes, " bytes (", std::fixed, std::setprecision(2),
                static_cast<double>(bytes) / (1 << 20), " MiB)");
}

}  // namespace lowtide
