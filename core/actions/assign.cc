#include "core/actions/assign.h"

#include <algorithm>
#include <cctype>
#include <unordered_map>
#include <utility>

#include "core/error.h"
#include "core/ir/graph_editor.h"
#include "core/providers/portability.h"

namespace lowtide {
namespace {

// Where a node or storage has moved to. Both are empty if it is where it was captured.
struct Place {
  std::string provider, device;
  [[nodiscard]] bool moved() const { return !provider.empty(); }
};

bool is_device(std::string_view name) {
  return name == "cpu" ||
         (name.starts_with("cuda:") && name.size() > 5 && name.size() < 8 &&
          std::ranges::all_of(name.substr(5), [](unsigned char c) { return std::isdigit(c); }));
}

class Mover {
 public:
  explicit Mover(Graph& graph)
      : graph_(graph), nodes_(graph.nodes.size()), storages_(graph.values.size()), editor_(graph) {
    for (const Value& value : graph.values) captured_.push_back(value.device);
  }

  void read(std::span<const Record> records, std::vector<SkippedRecord>& skipped) {
    const NodeIndex index(graph_);
    const Portability portability(graph_);
    for (const Record& record : records) {
      const std::string provider = parameter(record, "provider");
      const std::string device = parameter(record, "device");
      const std::string weight = parameter(record, "weight");
      const Place place = device.empty() ? Place{} : Place{provider, device};
      const auto skip = [&](std::string reason) { skipped.push_back({record, std::move(reason)}); };
      if (provider.empty() || !(device.empty() || is_device(device))) {
        skip("it names no provider, or an unknown device");
      } else if (!weight.empty()) {
        const auto input = std::ranges::find(graph_.inputs, weight, &Input::label);
        const auto at = static_cast<int>(input - graph_.inputs.begin());
        if (input == graph_.inputs.end() || (place.moved() && !portability.can_move_input(at))) {
          skip(concat(weight, " is not a weight that can move"));
        } else {
          storages_[input->value] = place;
        }
      } else {
        const std::vector<NodeId> nodes = index.find(record, skipped);
        const auto fixed = std::ranges::find_if(
            nodes, [&](NodeId n) { return place.moved() && !portability.can_move(n); });
        if (fixed != nodes.end()) {
          skip(concat(graph_.describe(*fixed), " cannot move to ", provider));
          continue;
        }
        for (const NodeId n : nodes) {
          nodes_[n] = place;
          graph_.nodes[n].provider = provider;
        }
      }
    }
  }

  void apply() {
    const auto count = static_cast<NodeId>(nodes_.size());
    std::vector<std::string> devices;
    for (NodeId n = 0; n < count; ++n) {
      devices.push_back(device_of(graph_, n));
      Node& node = graph_.nodes[n];
      if (node.op == ops::kGradient)
        nodes_[n] = storages_[graph_.inputs[index_argument(node)].value];
      if (!nodes_[n].moved()) continue;
      for (const ValueId value : defined_values(node)) storages_[value] = nodes_[n];
      for (Argument& argument : node.arguments) {
        if (names_device(argument, devices[n])) argument.data = nodes_[n].device;
      }
    }
    for (Value& value : graph_.values) {
      if (storages_[value.root].moved()) value.device = storages_[value.root].device;
    }
    // Outputs come before backward: a copy that both need must be made in forward.
    for (NodeId n = 0; n < count && graph_.nodes[n].phase == Phase::kForward; ++n) {
      bring_operands(n, devices[n]);
    }
    for (Output& output : graph_.outputs) {
      output.value = brought(output.value, {}, graph_.values[graph_.root(output.value)].producer);
    }
    for (NodeId n = 0; n < count; ++n) {
      if (graph_.nodes[n].phase == Phase::kBackward) bring_operands(n, devices[n]);
    }
    editor_.finish();
  }

 private:
  void bring_operands(NodeId n, const std::string& captured_on) {
    if (graph_.is_view(n)) return;
    Node node = graph_.nodes[n];  // Bringing adds nodes.
    const auto bring = [&](ValueId& id) {
      const bool is_number =
          captured_[id] == "cpu" && is_host_scalar(graph_.values[id], captured_on);
      id = brought(id, is_number ? Place{} : nodes_[n], n);
      for (ValueId v = id; graph_.root(v) != v && !node.provider.empty();) {
        Node& view = graph_.nodes[graph_.values[v].producer];
        view.provider = node.provider;
        v = operands(view).front();
      }
    };
    for_each_leaf(node.arguments, [&](Argument& argument) {
      if (auto* value = std::get_if<ValueRef>(&argument.data)) bring(value->id);
    });
    for (Write& write : node.writes) bring(write.target);
    graph_.nodes[n] = std::move(node);
  }

  // The value as `place` has it. A storage is copied whole and once, and its views are made again.
  ValueId brought(ValueId id, const Place& place, NodeId reader) {
    if (storages_[graph_.root(id)].provider == place.provider) return id;
    std::vector<ValueId> missing;
    for (ValueId v = id; !copies_.contains({v, place.provider});) {
      missing.push_back(v);
      if (graph_.root(v) == v) break;
      v = operands(graph_.nodes[graph_.values[v].producer]).front();
    }
    for (auto v = missing.rbegin(); v != missing.rend(); ++v) {
      if (graph_.root(*v) == *v) {
        copy_storage(*v, place, reader);
      } else {
        repeat_view(graph_.values[*v].producer, place, reader);
      }
    }
    return copies_.at({id, place.provider});
  }

  ValueId twin(ValueId id, const Place& place) {
    Value value = graph_.values[id];
    value.name += "_copy";
    value.device = place.moved() ? place.device : captured_[id];
    value.root = value.root == id ? kNone : copies_.at({value.root, place.provider});
    return copies_[{id, place.provider}] = editor_.add_value(std::move(value));
  }

  void copy_storage(ValueId root, const Place& place, NodeId reader) {
    const ValueId copy = twin(root, place);
    Value& value = graph_.values[copy];
    value.bytes = product(value.shape) * element_bytes(value.dtype);
    const Argument none;
    Node node{.op = "aten._to_copy.default",
              .arguments = {{ValueRef{root}}, none, none, {value.device}, none, {false}, none},
              .results = {copy}};
    graph_.nodes[editor_.add_node(std::move(node), reader)].provider = kCopyProvider;
  }

  void repeat_view(NodeId view, const Place& place, NodeId reader) {
    Node node = graph_.nodes[view];
    ValueId& source = std::get<ValueRef>(node.arguments.front().data).id;
    source = copies_.at({source, place.provider});
    for (ValueId& result : node.results) {
      if (result != kNone) result = twin(result, place);
    }
    editor_.add_node(std::move(node), reader);
  }

  Graph& graph_;
  std::vector<Place> nodes_, storages_;  // By node and by root, of those before the change.
  std::vector<std::string> captured_;    // By value: its device before the change.
  std::map<std::pair<ValueId, std::string>, ValueId> copies_;
  GraphEditor editor_;
};

}  // namespace

Record claim_record(const Provider& provider, bool moves, std::vector<std::string> nodes) {
  Record record{std::string(kAssignAction), std::move(nodes), {{"provider", provider.name}}};
  if (moves) record.parameters["device"] = provider.device;
  return record;
}

Record weight_record(const Provider& provider, bool moves, const std::string& label) {
  Record record = claim_record(provider, moves, {});
  record.parameters["weight"] = label;
  return record;
}

std::map<std::string, std::string> weight_providers(std::span<const Record> records) {
  std::map<std::string, std::string> providers;
  for (const Record& record : records) {
    if (record.action != kAssignAction || !record.parameters.contains("weight")) continue;
    providers[parameter(record, "weight")] = parameter(record, "provider");
  }
  return providers;
}

std::vector<std::string> inherited_annotations(const Graph& graph) {
  std::unordered_map<int, std::string> by_call;
  std::vector<std::string> annotations;
  for (const Node& node : graph.nodes) {
    const bool inherits = node.phase == Phase::kBackward && node.annotation.empty();
    annotations.push_back(inherits && node.call != kNone ? by_call[node.call] : node.annotation);
    if (node.phase == Phase::kForward && !node.annotation.empty()) {
      by_call.try_emplace(node.call, node.annotation);
    }
  }
  return annotations;
}

void assign(Graph& graph, std::span<const Record> records, std::vector<SkippedRecord>& skipped) {
  std::vector<std::string> annotations = inherited_annotations(graph);
  for (std::size_t n = 0; n < annotations.size(); ++n) {
    graph.nodes[n].annotation = std::move(annotations[n]);
  }
  Mover mover(graph);
  mover.read(records, skipped);
  mover.apply();
}

}  // namespace lowtide
