#include "core/ir/expr.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <ostream>

#include "core/error.h"
#include "core/ir/arithmetic.h"
#include "core/strings.h"

namespace lowtide {
namespace {

constexpr std::size_t kMaxTextBytes = 1 << 16;
constexpr std::size_t kMaxTerms = 4096;

}  // namespace

// A call if `function` is set, else a real constant or a symbol. The text identifies it.
struct Expr::Tree {
  std::string text;
  const Function* function = nullptr;
  std::vector<Expr> arguments;
  std::optional<double> real;

  [[nodiscard]] bool is(std::string_view name) const {
    return function != nullptr && function->name == name;
  }
};

// A sum of terms, each an integer times a sorted product of anything but sums and products.
struct Expr::Polynomial {
  struct Term {
    std::int64_t coefficient = 1;
    std::vector<Expr> factors;
  };
  std::map<std::string, Term, std::greater<>> terms;  // By their factors' text; the constant last.

  Polynomial() = default;
  explicit Polynomial(const Expr& expr) { add(expr); }

  void add(Term term) {
    std::ranges::sort(term.factors, {}, &Expr::text);
    const std::int64_t coefficient = term.coefficient;
    std::string key = joined(term.factors, "*", &Expr::text);
    auto [at, added] = terms.try_emplace(std::move(key), std::move(term));
    if (!added) at->second.coefficient = checked_add(at->second.coefficient, coefficient);
    if (at->second.coefficient == 0) terms.erase(at);
  }

  void add(const Expr& expr) {
    if (!expr.tree_) {
      add(Term{expr.constant_, {}});
    } else if (expr.tree_->is("add")) {
      for (const Expr& term : expr.tree_->arguments) add(term);
    } else if (expr.tree_->is("mul")) {
      const std::vector<Expr>& parts = expr.tree_->arguments;
      const auto coefficient = parts.front().as_integer();
      add(Term{coefficient.value_or(1), {parts.begin() + (coefficient ? 1 : 0), parts.end()}});
    } else {
      add(Term{1, {expr}});
    }
  }

  static Expr to_expr(Term term) {
    if (term.coefficient != 1 || term.factors.empty()) {
      term.factors.insert(term.factors.begin(), term.coefficient);
    }
    if (term.factors.size() == 1) return term.factors.front();
    return Expr(
        Tree{joined(term.factors, "*", &Expr::text), &find_function("mul"), term.factors, {}});
  }

  [[nodiscard]] Expr to_expr() const {
    std::vector<Expr> parts;
    parts.reserve(terms.size());
    for (const auto& [key, term] : terms) parts.push_back(to_expr(term));
    if (parts.size() < 2) return parts.empty() ? Expr(0) : parts.front();
    return Expr(Tree{joined(parts, " + ", &Expr::text), &find_function("add"), parts, {}});
  }
};

Expr::Expr(Tree tree) : tree_(std::make_shared<const Tree>(std::move(tree))) {
  if (tree_->text.size() > kMaxTextBytes) throw GraphError("an expression is longer than 64 KiB");
}

Expr Expr::real(double value) {
  return Expr(Tree{real_text(value), nullptr, {}, value});
}

Expr Expr::symbol(std::string name) {
  return Expr(Tree{std::move(name), nullptr, {}, {}});
}

Expr Expr::call(std::string_view function, std::vector<Expr> arguments) {
  const Function& found = find_function(function);
  const std::size_t least = found.arity == Arity::kOne ? 1 : 2;
  if (arguments.size() < least || (found.arity != Arity::kMany && arguments.size() > least)) {
    throw GraphError(concat("'", function, "' cannot take ", arguments.size(), " arguments"));
  }
  if (function == "mul") return product(arguments);
  if (const auto power = arguments.back().as_integer();
      function == "pow" && arguments.front().as_symbol() != nullptr && power > 1 && power < 5) {
    return product(std::vector(*power, arguments.front()));  // PyTorch writes n * n this way.
  }
  if (function == "add") {
    Polynomial sum;
    for (const Expr& term : arguments) sum.add(term);
    return sum.to_expr();
  }
  std::string text = concat(function, "(", joined(arguments, ", ", &Expr::text), ")");
  return Expr(Tree{std::move(text), &found, std::move(arguments), {}});
}

std::optional<std::int64_t> Expr::as_integer() const {
  return tree_ ? std::nullopt : std::optional(constant_);
}

const std::string* Expr::as_symbol() const {
  return tree_ && tree_->function == nullptr && !tree_->real ? &tree_->text : nullptr;
}

void Expr::collect_symbols(std::set<std::string>& names) const {
  if (const std::string* name = as_symbol()) names.insert(*name);
  if (!tree_) return;
  for (const Expr& argument : tree_->arguments) argument.collect_symbols(names);
}

Expr Expr::substitute(const std::unordered_map<std::string, Expr>& replacements) const {
  if (const std::string* name = as_symbol()) {
    const auto found = replacements.find(*name);
    return found == replacements.end() ? *this : found->second;
  }
  if (!tree_ || tree_->function == nullptr) return *this;
  std::vector<Expr> arguments = tree_->arguments;
  for (Expr& argument : arguments) argument = argument.substitute(replacements);
  return call(tree_->function->name, std::move(arguments));
}

Number Expr::evaluate(const Bindings& bindings) const {
  if (!tree_) return constant_;
  const Tree& tree = *tree_;
  if (tree.real) return *tree.real;
  if (tree.function == nullptr) {
    const auto found = bindings.find(tree.text);
    if (found == bindings.end()) throw GraphError(concat("symbol ", tree.text, " has no value"));
    return found->second;
  }
  Number result = tree.arguments.front().evaluate(bindings);
  if (tree.function->arity == Arity::kOne) return tree.function->apply(result, result);
  for (std::size_t i = 1; i < tree.arguments.size(); ++i) {
    result = tree.function->apply(result, tree.arguments[i].evaluate(bindings));
  }
  return result;
}

std::int64_t Expr::evaluate_integer(const Bindings& bindings) const {
  const Number number = evaluate(bindings);
  if (const auto* integer = std::get_if<std::int64_t>(&number)) return *integer;
  throw GraphError(concat(*this, " is ", as_double(number), ", where an integer is needed"));
}

std::string Expr::text() const {
  return tree_ ? tree_->text : std::to_string(constant_);
}

Expr operator+(const Expr& a, const Expr& b) {
  if (!a.tree_ && !b.tree_) return checked_add(a.constant_, b.constant_);
  Expr::Polynomial sum(a);
  sum.add(b);
  return sum.to_expr();
}

Expr operator*(const Expr& a, const Expr& b) {
  if (!a.tree_ && !b.tree_) return checked_multiply(a.constant_, b.constant_);
  const Expr::Polynomial left(a);
  const Expr::Polynomial right(b);
  if (left.terms.size() * right.terms.size() > kMaxTerms) {
    throw GraphError(concat("an expression has more than ", kMaxTerms, " terms"));
  }
  Expr::Polynomial result;
  for (const auto& [left_key, x] : left.terms) {
    for (const auto& [right_key, y] : right.terms) {
      Expr::Polynomial::Term term{checked_multiply(x.coefficient, y.coefficient), x.factors};
      term.factors.insert(term.factors.end(), y.factors.begin(), y.factors.end());
      result.add(std::move(term));
    }
  }
  return result.to_expr();
}

bool operator==(const Expr& a, const Expr& b) {
  if (a.tree_ && b.tree_) return a.tree_->text == b.tree_->text;
  return !a.tree_ && !b.tree_ && a.constant_ == b.constant_;
}

std::ostream& operator<<(std::ostream& out, const Expr& expr) {
  return out << expr.text();
}

Expr product(std::span<const Expr> factors) {
  Expr result = 1;
  for (const Expr& factor : factors) result = result * factor;
  return result;
}

double as_double(Number number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

std::string real_text(double value) {
  if (std::isnan(value)) return "nan";
  std::array<char, 32> buffer{};
  std::string text(buffer.data(), std::to_chars(buffer.begin(), buffer.end(), value).ptr);
  if (text.find_first_of(".en") == std::string::npos) text += ".0";
  return text;
}

}  // namespace lowtide
