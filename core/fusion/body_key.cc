#include "core/fusion/body_key.h"

#include <set>
#include <sstream>
#include <unordered_map>
#include <utility>

#include "core/error.h"

namespace lowtide::fusion {
namespace {

// Writes every field that decompose() may read. Text has its length before it.
class KeyWriter {
 public:
  BodyKey write(const Graph& body) && {
    for (const Value& value : body.values) {
      out_ << "\nvalue " << static_cast<int>(value.kind) << ' ' << value.root << ' ';
      add(value.dtype);
      add(value.device);
      add(value.shape);
      add(value.strides);
    }
    for (const Input& input : body.inputs) out_ << "\ninput " << input.value;
    for (const Node& node : body.nodes) {
      out_ << "\nnode " << node.random << node.effect << ' ';
      add(node.op);
      add(node.arguments);
      for (const ValueId result : node.results) out_ << ' ' << result;
      for (const Write& write : node.writes) out_ << ' ' << write.target << '>' << write.result;
    }
    for (const Output& output : body.outputs) out_ << "\noutput " << output.value;
    return {std::move(out_).str(), std::move(symbols_)};
  }

 private:
  template <typename Item>
  void add(const std::vector<Item>& items) {
    out_ << '[';
    for (const Item& item : items) add(item);
    out_ << ']';
  }

  void add(const Argument& argument) {
    out_ << '?' << argument.data.index();
    std::visit([this](const auto& data) { this->add(data); }, argument.data);
  }

  void add(std::monostate /*none*/) {}
  void add(bool truth) { out_ << truth; }
  void add(ValueRef value) { out_ << value.id; }
  void add(const std::string& text) { out_ << '#' << text.size() << ':' << text; }

  void add(const Expr& expr) {
    if (expr.as_integer()) return add(expr.text());
    const auto [at, is_new] = renamed_.try_emplace(expr.text());
    if (is_new) {
      std::set<std::string> names;
      expr.collect_symbols(names);
      for (const std::string& name : names) {
        const Expr number = Expr::symbol(concat('s', symbols_.size()));
        if (numbered_.emplace(name, number).second) symbols_.push_back(name);
      }
      at->second = expr.substitute(numbered_).text();
    }
    add(at->second);
  }

  std::ostringstream out_;
  std::vector<std::string> symbols_;
  std::unordered_map<std::string, Expr> numbered_;
  std::unordered_map<std::string, std::string> renamed_;  // By an expression's text.
};

}  // namespace

BodyKey body_key(const Graph& body) {
  return KeyWriter().write(body);
}

}  // namespace lowtide::fusion
