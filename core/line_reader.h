#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "core/expr.h"

namespace lowtide {

// Reads the tokens and expressions of one line of a graph's text. Faults throw GraphError.
class LineReader {
 public:
  static constexpr int kMaxDepth = 64;

  explicit LineReader(std::string_view line) : line_(line) {}

  [[nodiscard]] std::size_t column() const { return at_ + 1; }
  bool at_end();
  bool next_is(char c);
  // Consumes `token` if it comes next. A word must stand whole.
  bool accept(std::string_view token);
  void expect(std::string_view token);

  // Letters, digits, underscores and dots.
  std::string word();
  std::string quoted();
  Number number();
  int index();
  Expr expression(int depth = 0);

 private:
  void skip_spaces();
  bool at_number();
  Expr term(int depth);
  Expr factor(int depth);

  std::string_view line_;
  std::size_t at_ = 0;
};

// The inverse of LineReader::quoted.
std::string quote(std::string_view text);

}  // namespace lowtide
