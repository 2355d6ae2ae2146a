#pragma once

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <functional>
#include <iostream>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/strings.h"

// What the two programs share. CLI11 is slow to compile, so only their main files include this.
namespace lowtide {

// Adds --version, reads the arguments and calls `run`. Returns the exit status: 2 for a
// CLI::ParseError, which `run` may throw too, and 1 for any other error.
inline int run_command(CLI::App& app, int count, char** arguments,
                       const std::function<void()>& run) {
  app.set_version_flag("--version", app.get_name() + " " LOWTIDE_VERSION);
  app.get_formatter()->column_width(30);
  try {
    try {
      app.parse(count, arguments);
      run();
    } catch (const CLI::Success& answered) {
      app.exit(answered);
    }
    if (!std::cout.flush()) throw Error("cannot write to the standard output");
    return 0;
  } catch (const CLI::ParseError& error) {
    std::cerr << app.get_name() << ": " << error.what() << '\n'
              << CLI::Formatter().make_usage(&app, app.get_name());
    return 2;
  } catch (const std::exception& error) {
    std::cerr << app.get_name() << ": " << error.what() << '\n';
    return 1;
  }
}

// None for an empty text.
inline std::vector<std::string> comma_separated(std::string_view text) {
  std::vector<std::string> pieces;
  for (const std::string_view piece : split(text, ",")) {
    if (!piece.empty()) pieces.emplace_back(piece);
  }
  return pieces;
}

// "1234567 bytes (1.18 MiB)". Scripts read the first number.
inline std::string peak_text(Bytes bytes) {
  return concat(bytes, " bytes (", size_text(bytes), ')');
}

}  // namespace lowtide
