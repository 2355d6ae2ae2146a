#include "core/text/line_reader.h"

#include <cctype>
#include <charconv>
#include <utility>
#include <vector>

#include "core/error.h"

namespace lowtide {
namespace {

bool is_word_character(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '.';
}

std::string_view leading_word(std::string_view text) {
  std::size_t size = 0;
  while (size < text.size() && is_word_character(text[size])) ++size;
  return text.substr(0, size);
}

}  // namespace

void LineReader::skip_spaces() {
  at_ = std::min(line_.find_first_not_of(" \t\r", at_), line_.size());
}

bool LineReader::at_end() {
  skip_spaces();
  return at_ == line_.size() || line_[at_] == '#';
}

bool LineReader::next_is(char c) {
  return !at_end() && line_[at_] == c;
}

bool LineReader::accept(std::string_view token) {
  skip_spaces();
  const std::string_view rest = line_.substr(at_);
  if (is_word_character(token.front()) ? leading_word(rest) != token : !rest.starts_with(token)) {
    return false;
  }
  at_ += token.size();
  return true;
}

void LineReader::expect(std::string_view token) {
  if (!accept(token)) throw GraphError(concat("expected '", token, "'"));
}

void LineReader::expect_end() {
  if (!at_end()) throw GraphError("expected the end of the line");
}

std::string LineReader::word() {
  skip_spaces();
  const std::string_view found = leading_word(line_.substr(at_));
  if (found.empty()) throw GraphError("expected a name");
  at_ += found.size();
  return std::string(found);
}

std::string LineReader::quoted() {
  expect("\"");
  std::string text;
  while (at_ < line_.size() && line_[at_] != '"') {
    char c = line_[at_++];
    if (c == '\\' && at_ < line_.size()) {
      c = line_[at_++];
      if (c == 'n') c = '\n';
    }
    text += c;
  }
  expect("\"");
  return text;
}

bool LineReader::at_number() {
  skip_spaces();
  const std::string_view found = leading_word(line_.substr(at_ + (next_is('-') ? 1 : 0)));
  return found == "inf" || found == "nan" ||
         (!found.empty() && std::isdigit(static_cast<unsigned char>(found.front())) != 0);
}

Number LineReader::number() {
  if (!at_number()) throw GraphError("expected a number");
  const char* begin = line_.data() + at_;
  const char* end = line_.data() + line_.size();
  std::int64_t integer = 0;
  double real = 0;
  const auto as_integer = std::from_chars(begin, end, integer);
  const auto as_real = std::from_chars(begin, end, real);
  const bool is_real = as_real.ptr > as_integer.ptr;
  const auto& read = is_real ? as_real : as_integer;
  if (read.ec != std::errc()) throw GraphError("the number does not fit 64 bits");
  at_ += read.ptr - begin;
  return is_real ? Number(real) : Number(integer);
}

int LineReader::index() {
  const Number read = number();
  const auto* integer = std::get_if<std::int64_t>(&read);
  if (integer == nullptr || *integer < 0 || !std::in_range<int>(*integer)) {
    throw GraphError("expected an index");
  }
  return static_cast<int>(*integer);
}

Expr LineReader::expression(int depth) {
  Expr sum = term(depth);
  while (next_is('+') || next_is('-')) {
    if (accept("+")) {
      sum = sum + term(depth);
    } else {
      expect("-");
      sum = sum - term(depth);
    }
  }
  return sum;
}

Expr LineReader::term(int depth) {
  Expr result = factor(depth);
  while (accept("*")) result = result * factor(depth);
  return result;
}

Expr LineReader::factor(int depth) {
  if (depth > kMaxDepth) throw GraphError(concat("nested more than ", kMaxDepth, " deep"));
  if (at_number()) {
    const Number read = number();
    const auto* integer = std::get_if<std::int64_t>(&read);
    return integer != nullptr ? Expr(*integer) : Expr::real(as_double(read));
  }
  if (accept("-")) return Expr(0) - factor(depth + 1);
  if (accept("(")) {
    Expr inner = expression(depth + 1);
    expect(")");
    return inner;
  }
  std::string name = word();
  if (!accept("(")) return Expr::symbol(std::move(name));
  std::vector<Expr> arguments{expression(depth + 1)};
  while (accept(",")) arguments.push_back(expression(depth + 1));
  expect(")");
  return Expr::call(name, std::move(arguments));
}

void for_each_line(std::string_view text, const std::function<void(LineReader&)>& read,
                   std::size_t first_line) {
  for (std::size_t number = first_line; !text.empty(); ++number) {
    const std::size_t end = std::min(text.find('\n'), text.size());
    LineReader in(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
    try {
      if (!in.at_end()) read(in);
      in.expect_end();
    } catch (const GraphError& error) {
      throw GraphError(concat("line ", number, ", column ", in.column(), ": ", error.what()));
    }
  }
}

void check_format_version(std::string_view what, int found, int supported) {
  if (found == supported) return;
  throw GraphError(concat("the ", what, " has format version ", found,
                          ", and this Lowtide reads version ", supported));
}

std::string number_text(Number number) {
  const auto* integer = std::get_if<std::int64_t>(&number);
  return integer != nullptr ? std::to_string(*integer) : real_text(as_double(number));
}

std::string quote(std::string_view text) {
  std::string result = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\' || c == '\n') result += '\\';
    result += c == '\n' ? 'n' : c;
  }
  return result + '"';
}

}  // namespace lowtide
