#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/ir/expr.h"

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
  void expect_end();

  // Letters, digits, underscores and dots.
  std::string word();
  std::string quoted();
  Number number();
  int index();
  Expr expression(int depth = 0);

  // Items with commas between them, up to and including `close`.
  template <typename Read>
  auto list(std::string_view close, const Read& read) -> std::vector<decltype(read())> {
    std::vector<decltype(read())> items;
    while (!accept(close)) {
      if (!items.empty()) expect(",");
      items.push_back(read());
    }
    return items;
  }

 private:
  void skip_spaces();
  bool at_number();
  Expr term(int depth);
  Expr factor(int depth);

  std::string_view line_;
  std::size_t at_ = 0;
};

// Has `read` consume each line that is not blank, and adds the line and column to its faults.
void for_each_line(std::string_view text, const std::function<void(LineReader&)>& read,
                   std::size_t first_line = 1);

// Throws GraphError unless the two are equal.
void check_format_version(std::string_view what, int found, int supported);

// The inverses of LineReader::quoted and LineReader::number.
std::string quote(std::string_view text);
std::string number_text(Number number);

}  // namespace lowtide
