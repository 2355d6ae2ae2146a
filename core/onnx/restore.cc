#include "core/onnx/restore.h"

#include <algorithm>
#include <set>

#include "core/actions/assign.h"
#include "core/actions/chunk/chunk_node.h"
#include "core/actions/replay.h"
#include "core/error.h"
#include "core/providers/assignment.h"

namespace lowtide {
namespace {

std::vector<std::string> default_devices(const Graph& graph) {
  std::set<std::string> gpus;
  for (const Value& value : graph.values) gpus.insert(value.device);
  gpus.erase("cpu");
  std::vector<std::string> devices(gpus.begin(), gpus.end());
  devices.emplace_back("cpu");
  return devices;
}

std::vector<Record> assign_anew(const Graph& graph, const ReplayOptions& options,
                                std::vector<std::string>& notices) {
  std::vector<std::string> devices =
      options.providers.empty() ? default_devices(graph) : options.providers;
  if (devices.back() != "cpu") devices.emplace_back("cpu");
  PlacementOptions placement{.home = planned_device(graph),
                             .rules = LayerRules(options.layer_assignment)};
  for (int i = 0; std::cmp_less(i + 1, devices.size()); ++i) {
    const std::string device = devices[i] == "cuda" ? "cuda:0" : devices[i];
    if (device != "cpu" && !device.starts_with("cuda:")) {
      throw Error(concat("there is no provider for '", device, "'; choose from cpu and cuda:N"));
    }
    const std::string name = i == 0 ? std::string(kCudaProvider) : concat(kCudaProvider, ':', i);
    placement.providers.push_back({name, device, /*is_gpu=*/true, i, "nvidia"});
  }
  placement.providers.push_back({std::string(kCpuProvider), "cpu"});
  for (const Input& input : graph.inputs) {
    if (input.kind == InputKind::kParameter) placement.weights[input.label] = "";
  }
  return find_assignment(graph, placement, notices);
}

}  // namespace

Restored restore(Graph graph, const Decisions& decisions, const ReplayOptions& options) {
  Restored restored{.graph = std::move(graph)};
  std::vector<std::string>& notices = restored.notices;
  const bool reassigns = !options.providers.empty() || !options.layer_assignment.empty();
  std::vector<Record> records;
  if (reassigns) records = assign_anew(restored.graph, options, notices);
  std::map<std::string, int> left_out;
  for (const Record& record : decisions.records) {
    if (record.action == kAssignAction ? !reassigns : options.records) {
      records.push_back(record);
    } else {
      ++left_out[record.action];
    }
  }
  for (const auto& [action, count] : left_out) {
    notices.push_back(
        concat("skipped ", action, " (", count, count == 1 ? " record" : " records",
               "): ", action == kAssignAction ? "there is a new assignment" : "records are off"));
  }
  for (const SkippedRecord& skipped : replay(restored.graph, records)) {
    notices.push_back(describe(skipped));
  }

  auto [schedule, notice] = saved_schedule(restored.graph, decisions);
  restored.schedule = std::move(schedule);
  if (!notice.empty()) notices.push_back(std::move(notice));
  restored.sizes = complete_bindings(restored.graph, decisions.sizes);
  restored.usage = saved_usage(restored.graph, decisions);
  restored.scratch = saved_scratch(restored.graph, decisions, restored.sizes);
  return restored;
}

Usage saved_usage(const Graph& graph, const Decisions& decisions) {
  Usage usage = decisions.usage.value_or(default_usage(graph));
  usage.accumulating = false;
  usage.stepping = {};
  // Chunking adds outputs after the captured ones.
  usage.seeded.resize(graph.outputs.size());
  usage.held.resize(graph.outputs.size());
  for (const LazyOutputSpec& lazy : lazy_outputs(graph)) {
    usage.seeded[lazy.output] = usage.held[lazy.output] = false;
  }
  return usage;
}

Bytes saved_overhead(const Decisions& decisions) {
  std::optional<Bytes> overhead;
  for (const auto& [name, cost] : decisions.costs) {
    overhead = std::min(overhead.value_or(cost.scratch), cost.scratch);
  }
  return overhead.value_or(0);
}

std::vector<Bytes> saved_scratch(const Graph& graph, const Decisions& decisions,
                                 const Bindings& sizes) {
  const Bytes overhead = saved_overhead(decisions);
  std::vector<Bytes> scratch;
  scratch.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    scratch.push_back((node.scratch + overhead).evaluate_integer(sizes));
  }
  for (const auto& [node, cost] : known_costs(decisions, graph)) scratch[node] = cost.scratch;
  return scratch;
}

std::string describe(const SkippedRecord& skipped) {
  const auto& [action, nodes, parameters] = skipped.record;
  std::string text = "skipped " + action;
  if (!nodes.empty()) text += " of %" + nodes.front();
  if (nodes.size() > 1) text += concat(" and ", nodes.size() - 1, " more");
  return text + ": " + skipped.reason;
}

}  // namespace lowtide
