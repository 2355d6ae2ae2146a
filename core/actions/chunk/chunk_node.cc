#include "core/actions/chunk/chunk_node.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/ir/dataflow.h"
#include "core/schedule/program.h"
#include "core/schedule/simulate.h"

namespace lowtide {
namespace {

constexpr auto kModeNames = std::to_array<std::string_view>({"run", "values", "pullback"});
constexpr std::size_t kArgumentCount = 10;

void require(bool condition) {
  if (!condition) throw GraphError("its arguments do not describe a loop over chunks of rows");
}

template <typename T>
const T& as(const Argument& argument) {
  require(std::holds_alternative<T>(argument.data));
  return std::get<T>(argument.data);
}

std::int64_t integer(const Argument& argument, std::int64_t least, std::int64_t most) {
  const auto value = as<Expr>(argument).as_integer();
  require(value && least <= *value && *value <= most);
  return *value;
}

}  // namespace

ChunkedNode ChunkedNode::of(const Node& node) {
  require(node.op == ops::kChunked && node.body && node.arguments.size() == kArgumentCount);
  const Graph& body = node.body->graph;
  const std::vector<Argument>& given = node.arguments;
  const auto mode = std::ranges::find(kModeNames, as<std::string>(given[1])) - kModeNames.begin();
  require(mode < std::ssize(kModeNames));
  ChunkedNode loop{.mode = static_cast<Mode>(mode),
                   .rows = as<Expr>(given[2]),
                   .chunk_rows = integer(given[3], 1, INT32_MAX),
                   .symbol = as<std::string>(given[4]),
                   .mask = static_cast<int>(integer(given[5], kNone, std::ssize(body.inputs) - 1)),
                   .repeats = static_cast<int>(integer(given[6], 0, INT32_MAX)),
                   .partial = as<bool>(given[7])};
  for (const Argument& type : as<Argument::List>(given[8])) {
    const auto& parts = as<Argument::List>(type);
    require(!parts.empty());
    Result& result = loop.results.emplace_back(Result{as<std::string>(parts[0]), {}});
    element_bytes(result.dtype);
    for (std::size_t d = 1; d < parts.size(); ++d) result.shape.push_back(as<Expr>(parts[d]));
  }
  require(loop.results.size() == body.outputs.size());
  return loop;
}

std::vector<Argument> ChunkedNode::arguments(const std::vector<ValueId>& operands,
                                             const Graph& body) const {
  Argument::List values;
  for (const ValueId id : operands) values.push_back({ValueRef{id}});
  Argument::List types;
  for (const Result& result : results) {
    Argument::List parts{{result.dtype}};
    for (const Expr& size : result.shape) parts.push_back({size});
    types.push_back({std::move(parts)});
  }
  // Listing the body's symbols puts the node after those that bind them.
  std::set<std::string> names;
  for (const Node& node : body.nodes) names.merge(used_symbols(body, node));
  names.erase(symbol);
  Argument::List symbols;
  for (const std::string& name : names) symbols.push_back({Expr::symbol(name)});
  return {{std::move(values)},
          {std::string(kModeNames[static_cast<std::size_t>(mode)])},
          {rows},
          {Expr(chunk_rows)},
          {symbol},
          {Expr(mask)},
          {Expr(repeats)},
          {partial},
          {std::move(types)},
          {std::move(symbols)}};
}

int ChunkedNode::row_axis(const Value& value) const {
  const auto found = std::ranges::find_if(
      value.shape, [&](const Expr& size) { return entries_per_row(size) > 0; });
  return found == value.shape.end() ? kNone : static_cast<int>(found - value.shape.begin());
}

std::int64_t ChunkedNode::entries_per_row(const Expr& size) const {
  if (size.as_integer()) return 0;
  if (const std::string* name = size.as_symbol()) return *name == symbol ? 1 : 0;
  const std::int64_t entries = size.substitute({{symbol, 1}}).as_integer().value_or(0);
  return entries > 0 && size == Expr::symbol(symbol) * entries ? entries : 0;
}

Expr ChunkedNode::workspace(const Graph& body) const {
  Expr bytes;
  if (mode != Mode::kRun) return bytes;
  const std::vector<bool> all(body.outputs.size(), true);
  const MemoryForecast forecast =
      simulate(body, lower(body, captured_schedule(body)), complete_bindings(body), {all, all});
  for (const ValueId id : forecast.live_at_peak) {
    if (row_axis(body.values[id]) != kNone) bytes = bytes + body.values[id].bytes;
  }
  for (const Output& output : body.outputs) {
    const Value& value = body.values[output.value];
    const std::string dtype = summing_dtype(value.dtype);
    if (row_axis(value) != kNone) continue;
    if (dtype != value.dtype) bytes = bytes + (product(value.shape) * element_bytes(dtype));
    if (value.shape.size() > 2) bytes = bytes + value.bytes;  // Only matrices are added in place.
  }
  return bytes;
}

Symbol declare_chunk_rows(Graph& graph, const std::string& stem, const Expr& rows,
                          std::int64_t chunk_rows) {
  Symbol symbol{.name = stem + "_rows",
                .hint = chunk_rows,
                .upper_bound = Expr::call("min", {rows, chunk_rows})};
  while (std::ranges::count(graph.symbols, symbol.name, &Symbol::name) > 0) symbol.name += '_';
  return graph.symbols.emplace_back(std::move(symbol));
}

Node loop_node(const Graph& graph, ChunkedNode loop, std::shared_ptr<const Body> body,
               const std::vector<ValueId>& operands, const std::vector<ValueId>& results) {
  for (const ValueId id : results) {
    loop.results.push_back({graph.values[id].dtype, graph.values[id].shape});
  }
  Node node{.op = std::string(ops::kChunked),
            .arguments = loop.arguments(operands, body->graph),
            .results = results};
  node.scratch = loop.workspace(body->graph);
  node.body = std::move(body);
  return node;
}

Usage chunked_usage(const Graph& graph, const std::vector<LazyOutputSpec>& lazy,
                    const Usage& callers, bool all_sources) {
  Usage usage = callers;
  usage.seeded.resize(graph.outputs.size());
  usage.held.resize(graph.outputs.size());
  for (const LazyOutputSpec& spec : lazy) {
    const bool held = all_sources || callers.held[spec.output];
    usage.seeded[spec.output] = false;
    usage.held[spec.output] = held;
    for (const int k : spec.sources) usage.held[k] = usage.held[k] || held;
    for (const int k : spec.ports) {
      usage.seeded[k] = callers.seeded[spec.output];
      usage.held[k] = held;
    }
  }
  return usage;
}

int output_index(const Graph& graph, ValueId value) {
  for (auto k = static_cast<int>(graph.outputs.size()); k-- > 0;) {
    if (graph.outputs[k].value == value) return k;
  }
  return kNone;
}

std::vector<LazyOutputSpec> lazy_outputs(const Graph& graph) {
  std::vector<LazyOutputSpec> specs;
  const auto returned = [&](ValueId value) {
    const int k = output_index(graph, value);
    if (k == kNone) throw GraphError("a lazy output needs a value that the graph does not return");
    return k;
  };
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    const Node& node = graph.nodes[n];
    if (node.op != ops::kChunked) continue;
    const ChunkedNode::Mode mode = ChunkedNode::of(node).mode;
    if (mode == ChunkedNode::Mode::kRun) continue;
    std::vector<ValueId> read = operands(node);
    auto spec = specs.end();
    if (mode == ChunkedNode::Mode::kValues) {
      require(node.results.size() == 1);
      spec = specs.insert(spec, {.output = returned(node.results[0]), .values = n});
    } else {
      require(!read.empty());
      spec = std::ranges::find(specs, graph.values[read[0]].producer, &LazyOutputSpec::values);
      require(spec != specs.end());
      spec->pullback = n;
      for (const ValueId port : node.results) spec->ports.push_back(returned(port));
      read.erase(read.begin());
    }
    for (const ValueId source : read) {
      if (!graph.is_input(source)) spec->sources.push_back(returned(source));
    }
  }
  return specs;
}

std::vector<std::size_t> memory_order(const Value& value, const Bindings& sizes) {
  std::vector<std::size_t> order(value.shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {},
                           [&](std::size_t d) { return value.strides[d].evaluate_integer(sizes); });
  return order;
}

std::vector<Expr> strides_in_order(const std::vector<Expr>& shape,
                                   const std::vector<std::size_t>& order) {
  std::vector<Expr> strides(shape.size());
  Expr stride = 1;
  for (const std::size_t d : order) strides[d] = std::exchange(stride, stride * shape[d]);
  return strides;
}

std::string summing_dtype(const std::string& dtype) {
  return dtype == "float16" || dtype == "bfloat16" ? "float32" : dtype;
}

}  // namespace lowtide
