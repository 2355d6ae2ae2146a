#include "recompute/plans/json_reader.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "recompute/plans/plan.h"

namespace lowtide {
namespace {

constexpr std::size_t kNowhere = std::string::npos;
constexpr double kLargestExactReal = 0x1p53;

struct StrictJson {
  std::string text;  // Comments and trailing commas are now spaces, so every offset still holds.
  std::vector<std::size_t> starts;  // Of each key and value, in order.
};

std::size_t string_end(const std::string& text, std::size_t begin) {
  std::size_t at = begin + 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return at + 1;
}

// Returns `begin` if no comment starts there.
std::size_t comment_end(const PlanSource& source, std::size_t begin) {
  const std::string& text = source.text();
  if (text.compare(begin, 2, "//") == 0) {
    return std::min(text.find_first_of("\r\n", begin), text.size());
  }
  if (text.compare(begin, 2, "/*") != 0) return begin;
  const std::size_t close = text.find("*/", begin + 2);
  if (close == kNowhere) source.fail(begin, "this comment is never closed");
  return close + 2;
}

// Only finds where tokens start and end. Judging them is left to the parser.
StrictJson make_strict(const PlanSource& source) {
  StrictJson strict{.text = source.text()};
  std::string& text = strict.text;
  std::size_t comma = kNowhere;  // The previous token, if it is a comma that follows a value.
  bool after_value = false;
  int depth = 0;
  for (std::size_t at = 0, end = 0; at < text.size(); at = end) {
    const char c = text[at];
    end = at + 1;
    if (c == ' ' || c == '\t' || c == '\r' || c == '\n') continue;
    if (const std::size_t close = c == '/' ? comment_end(source, at) : at; close != at) {
      std::fill_n(&text[at], close - at, ' ');
      end = close;
      continue;
    }
    if (c == '[' || c == '{') {
      if (++depth > kMaxPlanDepth) {
        source.fail(at, concat("the nesting is deeper than ", kMaxPlanDepth, " levels"));
      }
      strict.starts.push_back(at);
    } else if (c == ']' || c == '}') {
      --depth;
      if (comma != kNowhere) text[comma] = ' ';
    } else if (c != ',' && c != ':') {
      strict.starts.push_back(at);
      end = c == '"' ? string_end(text, at) : text.find_first_of(" \t\r\n,:[]{}\"/", end);
    }
    comma = c == ',' && after_value ? at : kNowhere;
    after_value = c != ',' && c != ':' && c != '[' && c != '{';
  }
  return strict;
}

// nlohmann's message without its code, its position, and the bytes that it last read, which may end
// in the middle of a character.
std::string syntax_cause(std::string message) {
  const std::size_t dash = message.find(" - ");
  message.erase(0, dash != kNowhere ? dash + 3 : message.find("] ") + 2);
  if (const std::size_t read = message.find("; last read"); read != kNowhere) {
    const std::size_t expected = message.rfind("'; expected ");
    message.erase(read, expected != kNowhere && expected > read ? expected + 1 - read : kNowhere);
  }
  return "invalid JSON: " + message;
}

// Receives the parser's events, one for each of `starts`.
class TreeBuilder final : public nlohmann::json_sax<nlohmann::json> {
 public:
  TreeBuilder(const PlanSource& source, const std::vector<std::size_t>& starts, JsonValue& root)
      : source_(source), starts_(starts), root_(root) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }  // JSON text has none.
  bool number_integer(std::int64_t value) override { return add(value); }

  bool number_unsigned(std::uint64_t value) override {
    if (!std::in_range<std::int64_t>(value)) fail_too_large();
    return add(static_cast<std::int64_t>(value));
  }

  bool number_float(double value, const std::string& text) override {
    if (text.find_first_of(".eE") == kNowhere) fail_too_large();
    // JSON Schema counts 2.0 as an integer.
    const bool whole = value == std::trunc(value) && std::abs(value) <= kLargestExactReal;
    return whole ? add(static_cast<std::int64_t>(value)) : add(value);
  }

  bool start_array(std::size_t /*size*/) override { return open(JsonValue::Array()); }
  bool start_object(std::size_t /*size*/) override { return open(JsonValue::Object()); }
  bool end_array() override { return close(); }
  bool end_object() override { return close(); }

  bool key(std::string& key) override {
    std::get<JsonValue::Object>(open_.back()->data).push_back({std::move(key), take_start()});
    return true;
  }

  bool parse_error(std::size_t bytes_read, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    // The parser has read past the token at fault. If that is a key or a value, point at its start.
    const std::size_t last = std::max<std::size_t>(bytes_read, 1) - 1;
    source_.fail(next_ < starts_.size() ? std::min(starts_[next_], last) : last,
                 syntax_cause(error.what()));
  }

 private:
  std::size_t take_start() { return starts_[std::min(next_++, starts_.size() - 1)]; }

  [[noreturn]] void fail_too_large() {
    source_.fail(take_start(), "this number does not fit in 64 bits");
  }

  JsonValue& next_value() {
    if (open_.empty()) return root_;
    if (auto* array = std::get_if<JsonValue::Array>(&open_.back()->data)) {
      return array->emplace_back();
    }
    return std::get<JsonValue::Object>(open_.back()->data).back().value;
  }

  template <typename T>
  JsonValue& place(T data) {
    JsonValue& value = next_value();
    value.data.emplace<T>(std::move(data));
    value.offset = take_start();
    return value;
  }

  template <typename T>
  bool add(T data) {
    place(std::move(data));
    return true;
  }

  template <typename T>
  bool open(T container) {
    open_.push_back(&place(std::move(container)));
    return true;
  }

  bool close() {
    open_.pop_back();
    return true;
  }

  const PlanSource& source_;
  const std::vector<std::size_t>& starts_;
  JsonValue& root_;
  std::size_t next_ = 0;
  // Only the innermost container grows, so these pointers stay valid.
  std::vector<JsonValue*> open_;
};

}  // namespace

std::string_view JsonValue::kind() const {
  constexpr std::string_view kKinds[] = {"null",     "a boolean", "an integer", "a real number",
                                         "a string", "a list",    "an object"};
  return kKinds[data.index()];
}

JsonValue read_json(const PlanSource& source) {
  const StrictJson strict = make_strict(source);
  JsonValue root;
  TreeBuilder builder(source, strict.starts, root);
  nlohmann::json::sax_parse(strict.text, &builder);
  return root;
}

}  // namespace lowtide
