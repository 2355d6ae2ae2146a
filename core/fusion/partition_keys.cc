#include "core/fusion/partition_keys.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <utility>

namespace lowtide::fusion {
namespace {

// Lists and text have their length before them, so no two descriptions run together alike.
struct Description {
  void add(std::int64_t number) {
    const auto raw = std::bit_cast<std::array<char, sizeof number>>(number);
    bytes.append(raw.data(), raw.size());
  }
  void add(const std::string& text) {
    add(std::ssize(text));
    bytes += text;
  }
  void add(const Expr& expr) {
    const std::optional<std::int64_t> integer = expr.as_integer();
    bytes += integer ? 'i' : 'e';
    integer ? add(*integer) : add(expr.text());
  }
  void add(const Argument& argument) {
    bytes += static_cast<char>(argument.data.index());
    std::visit([this](const auto& data) { this->add(data); }, argument.data);
  }
  void add(bool truth) { bytes += static_cast<char>(truth); }
  void add(std::monostate /*none*/) {}
  void add(ValueRef /*value*/) {}
  template <typename Item>
  void add(const std::vector<Item>& items) {
    add(std::ssize(items));
    for (const Item& item : items) add(item);
  }

  std::string bytes;
};

}  // namespace

PartitionKeys::PartitionKeys(const Graph& graph)
    : graph_(graph),
      value_kinds_(graph.values.size(), kNone),
      node_kinds_(graph.nodes.size(), kNone) {}

std::string PartitionKeys::operator()(const Partition& partition) {
  Description key;
  std::vector<ValueId> seen;
  const auto place = [&](ValueId id) -> std::int64_t {
    const auto at = std::ranges::find(seen, id) - seen.begin();
    if (at == std::ssize(seen)) seen.push_back(id);
    return at;
  };
  const auto add = [&](ValueId id) {
    if (id == kNone) return;
    key.add(place(id));
    key.add(place(graph_.root(id)));
    key.add(std::int64_t{kind_of_value(id)});
  };
  key.add(std::ssize(partition.operands));
  key.add(std::ssize(partition.nodes));
  std::ranges::for_each(partition.operands, add);
  for (const NodeId n : partition.nodes) {
    const Node& node = graph_.nodes[n];
    key.add(std::int64_t{kind_of_node(n)});
    for_each_leaf(node.arguments, [&](const Argument& argument) {
      if (const auto* value = std::get_if<ValueRef>(&argument.data)) add(value->id);
    });
    std::ranges::for_each(node.results, add);
    for (const Write& write : node.writes) {
      add(write.target);
      add(write.result);
    }
  }
  std::ranges::for_each(partition.results, add);
  return std::move(key.bytes);
}

int PartitionKeys::kind_of_value(ValueId id) {
  if (value_kinds_[id] == kNone) {
    const Value& value = graph_.values[id];
    Description description;
    description.add(static_cast<std::int64_t>(value.kind));
    description.add(value.dtype);
    description.add(value.device);
    description.add(value.shape);
    description.add(value.strides);
    value_kinds_[id] = number(std::move(description.bytes));
  }
  return value_kinds_[id];
}

int PartitionKeys::kind_of_node(NodeId id) {
  if (node_kinds_[id] == kNone) {
    const Node& node = graph_.nodes[id];
    Description description;
    description.add(node.op);
    description.add(node.arguments);
    description.add(node.random);
    description.add(node.effect);
    description.add(std::ssize(node.writes));
    for (const ValueId result : node.results) description.add(result == kNone);
    node_kinds_[id] = number(std::move(description.bytes));
  }
  return node_kinds_[id];
}

int PartitionKeys::number(std::string description) {
  const auto next = static_cast<int>(numbers_.size());
  return numbers_.try_emplace(std::move(description), next).first->second;
}

}  // namespace lowtide::fusion
