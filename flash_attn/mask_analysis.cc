#include "flash_attn/mask_analysis.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <utility>
#include <variant>

#include "core/ops/op_traits.h"

namespace lowtide {
namespace {

constexpr int kMaxVisits = 256;

// What the index along one dimension of a tensor is, for an element of the mask.
enum class Axis : std::uint8_t { kRow, kColumn, kZero, kOther };
using Axes = std::vector<Axis>;

// An integer: `row` times the row, plus `column` times the column, plus `offset`.
struct Position {
  std::int64_t row = 0, column = 0;
  Expr offset;
};

using Form = std::variant<std::monostate, Triangle, Position>;

std::optional<double> number_in(const Argument& argument) {
  if (const auto* truth = std::get_if<bool>(&argument.data)) return *truth;
  const auto* expr = std::get_if<Expr>(&argument.data);
  std::set<std::string> symbols;
  if (expr != nullptr) expr->collect_symbols(symbols);
  if (expr == nullptr || !symbols.empty()) return std::nullopt;
  return as_double(expr->evaluate({}));
}

template <typename Function, typename... Forms>
Form on_triangles(const Function& function, const Forms&... forms) {
  if (!(std::holds_alternative<Triangle>(forms) && ...)) return {};
  return Triangle{static_cast<double>(function(std::get<Triangle>(forms).lower...)),
                  static_cast<double>(function(std::get<Triangle>(forms).upper...))};
}

// What a tensor of that dtype makes of the form. Only what every rounding leaves alike is kept.
Form stored_as(const std::string& dtype, const Form& form) {
  if (std::holds_alternative<Position>(form)) {
    return dtype == "int64" || dtype == "int32" ? form : Form{};
  }
  const auto* triangle = std::get_if<Triangle>(&form);
  if (triangle == nullptr) return {};
  if (dtype == "bool") return on_triangles([](double x) { return x != 0; }, form);
  const double lowest = lowest_finite(dtype);
  const auto is_kept = [&](double x) {
    return x == 0 || x == 1 || (lowest < 0 && x <= -1e4 && (x >= lowest || std::isinf(x)));
  };
  return is_kept(triangle->lower) && is_kept(triangle->upper) ? form : Form{};
}

class Analysis {
 public:
  explicit Analysis(const Graph& graph) : graph_(graph) {}

  Form of(ValueId id, Axes axes) {
    const Value& value = graph_.values[id];
    if (value.producer == kNone || ++visits_ > kMaxVisits || value.shape.size() > axes.size()) {
      return {};
    }
    axes.erase(axes.begin(), axes.end() - std::ssize(value.shape));  // As broadcasting has it.
    for (std::size_t d = 0; d < axes.size(); ++d) {
      if (value.shape[d] == 1) axes[d] = Axis::kZero;
    }
    const Node& node = graph_.nodes[value.producer];
    const auto writes_a_part = [&](const Write& w) { return graph_.root(w.target) != w.target; };
    if (!node.op.starts_with("aten.") || node.arguments.empty() ||
        std::ranges::any_of(node.writes, writes_a_part)) {
      return {};
    }
    std::string_view op = without_overload(node.op).substr(5);
    if (op.ends_with('_')) op.remove_suffix(1);
    return stored_as(value.dtype,
                     value.root != id ? of_view(op, node, value, axes) : of_result(op, node, axes));
  }

 private:
  Form operand(const Node& node, std::size_t at, const Axes& axes) {
    if (at >= node.arguments.size()) return {};
    const Argument& argument = node.arguments[at];
    if (const auto* value = std::get_if<ValueRef>(&argument.data)) return of(value->id, axes);
    const std::optional<double> number = number_in(argument);
    return number ? Form(Triangle{*number, *number}) : Form{};
  }

  // The argument as an integer, given its form.
  static std::optional<Position> position(const Node& node, std::size_t at, const Form& form) {
    if (const auto* known = std::get_if<Position>(&form)) return *known;
    if (at >= node.arguments.size()) return std::nullopt;
    const auto* expr = std::get_if<Expr>(&node.arguments[at].data);
    if (expr == nullptr || !(expr->as_integer() || expr->as_symbol() != nullptr)) return {};
    return Position{.offset = *expr};
  }

  static bool has(const Node& node, std::size_t at, double number) {
    return at < node.arguments.size() && number_in(node.arguments[at]) == number;
  }

  Form of_view(std::string_view op, const Node& node, const Value& value, const Axes& axes) {
    const ValueId source = operands(node).front();
    const std::vector<Expr>& shape = graph_.values[source].shape;
    const bool from_the_front = op == "slice" && has(node, 2, 0) && has(node, 4, 1);
    if (op == "expand" || from_the_front) return of(source, axes);
    if (op == "t" && axes.size() == 2) return of(source, {axes[1], axes[0]});
    if (op != "unsqueeze" && op != "squeeze" && op != "view" && op != "_unsafe_view") return {};
    // Only dimensions of one element may come or go.
    Axes inner(shape.size(), Axis::kZero);
    std::size_t at = 0;
    for (std::size_t d = 0; d < axes.size(); ++d) {
      if (value.shape[d] == 1) continue;
      while (at < shape.size() && shape[at] == 1) ++at;
      if (at == shape.size() || shape[at] != value.shape[d]) return {};
      inner[at++] = axes[d];
    }
    return graph_.values[source].dtype == value.dtype ? of(source, std::move(inner)) : Form{};
  }

  Form of_result(std::string_view op, const Node& node, const Axes& axes) {
    const auto at = [&](std::size_t index) { return operand(node, index, axes); };
    if (op == "ones" || op == "ones_like" || op == "new_ones") return Triangle{1, 1};
    if (op == "zeros" || op == "zeros_like" || op == "new_zeros") return Triangle{0, 0};
    if (op == "full" || op == "full_like" || op == "fill") return at(1);
    if (op == "new_full") return at(2);
    if (op == "scalar_tensor" || op == "clone" || op == "_to_copy") return at(0);
    if (op == "arange") return of_range(node, axes);
    if (op == "tril" || op == "triu") {
      const bool is_upright =
          axes.size() >= 2 && axes.back() == Axis::kColumn && axes[axes.size() - 2] == Axis::kRow;
      if (!is_upright || !has(node, 1, op == "tril" ? 0 : 1)) return {};
      const Form kept = op == "tril" ? Triangle{1, 0} : Triangle{0, 1};
      return on_triangles([](double x, double keeps) { return keeps != 0 ? x : 0; }, at(0), kept);
    }
    const auto choose = [](double truth, double x, double y) { return truth != 0 ? x : y; };
    if (op == "where") return on_triangles(choose, at(0), at(1), at(2));
    if (op == "masked_fill") return on_triangles(choose, at(1), at(2), at(0));
    if (op == "mul") return on_triangles(std::multiplies(), at(0), at(1));
    if (op == "rsub" && has(node, 2, 1)) return on_triangles(std::minus(), at(1), at(0));
    if ((op == "add" || op == "sub") && has(node, 2, 1)) {
      const auto sum = combine(node, at(0), at(1), op == "add" ? 1 : -1);
      return sum ? Form(*sum) : Form{};
    }
    if (graph_.values[defined_values(node).front()].dtype != "bool") return {};
    if (op == "logical_not" || op == "bitwise_not") return on_triangles(std::logical_not(), at(0));
    if (op == "logical_and" || op == "bitwise_and") {
      return on_triangles(std::logical_and(), at(0), at(1));
    }
    if (op == "eq" || op == "ne") {
      // Large numbers may have been rounded.
      if (!has(node, 1, 0) && !has(node, 1, 1)) return {};
      return on_triangles([&](double x, double y) { return (x == y) == (op == "eq"); }, at(0),
                          at(1));
    }
    if (op != "le" && op != "lt" && op != "ge" && op != "gt") return {};
    return of_comparison(op, combine(node, at(0), at(1), -1));
  }

  static Form of_range(const Node& node, const Axes& axes) {
    const bool has_start = node.op != "aten.arange.default";
    const auto* start = std::get_if<Expr>(&node.arguments.front().data);
    if (axes.size() != 1 || axes[0] == Axis::kOther || start == nullptr ||
        (node.op == "aten.arange.start_step" && !has(node, 2, 1))) {
      return {};
    }
    return Position{axes[0] == Axis::kRow ? 1 : 0, axes[0] == Axis::kColumn ? 1 : 0,
                    has_start ? *start : 0};
  }

  static std::optional<Position> combine(const Node& node, const Form& first, const Form& second,
                                         std::int64_t sign) {
    const std::optional<Position> a = position(node, 0, first);
    const std::optional<Position> b = position(node, 1, second);
    if (!a || !b) return std::nullopt;
    return Position{a->row + (sign * b->row), a->column + (sign * b->column),
                    a->offset + (b->offset * sign)};
  }

  static Form of_comparison(std::string_view op, const std::optional<Position>& difference) {
    if (!difference || !difference->offset.as_integer()) return {};
    // Turn it into: row * r + column * c + offset >= 0.
    const std::int64_t sign = op.starts_with('g') ? 1 : -1;
    const std::int64_t row = sign * difference->row;
    const std::int64_t column = sign * difference->column;
    const double offset =
        (static_cast<double>(sign) * as_double(*difference->offset.as_integer())) -
        (op.ends_with('t') ? 1 : 0);
    if (row >= 0 && column >= 0 && offset >= 0) return Triangle{1, 1};
    if (row == 1 && column == -1 && offset == 0) return Triangle{1, 0};
    if (row == -1 && column == 1 && offset == -1) return Triangle{0, 1};
    return {};
  }

  const Graph& graph_;
  int visits_ = 0;
};

}  // namespace

std::optional<Triangle> as_triangle(const Graph& graph, ValueId value) {
  Axes axes(std::max<std::size_t>(graph.values[value].shape.size(), 2) - 2, Axis::kOther);
  axes.insert(axes.end(), {Axis::kRow, Axis::kColumn});
  const Form form = Analysis(graph).of(value, std::move(axes));
  const auto* triangle = std::get_if<Triangle>(&form);
  return triangle == nullptr ? std::nullopt : std::optional(*triangle);
}

std::optional<double> as_constant(const Graph& graph, const Argument& argument) {
  const auto* value = std::get_if<ValueRef>(&argument.data);
  if (value == nullptr) return number_in(argument);
  const std::optional<Triangle> triangle = as_triangle(graph, value->id);
  return triangle && triangle->lower == triangle->upper ? std::optional(triangle->lower)
                                                        : std::nullopt;
}

double lowest_finite(std::string_view dtype) {
  if (dtype == "float16") return -65504;
  if (dtype == "bfloat16") return -0x1.fep127;
  if (dtype == "float32") return std::numeric_limits<float>::lowest();
  return dtype == "float64" ? std::numeric_limits<double>::lowest() : 0;
}

}  // namespace lowtide
