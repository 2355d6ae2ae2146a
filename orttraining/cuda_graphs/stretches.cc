#include "orttraining/cuda_graphs/stretches.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/ir/dataflow.h"
#include "core/ops/op_traits.h"
#include "core/providers/portability.h"

namespace lowtide {
namespace {

// Fewer launches cost less than the copies into and out of a graph.
constexpr int kMinKernels = 8;

// Its op is capturable, and has no arguments for which it waits for the device.
bool only_launches(const Graph& graph, const Node& node) {
  if (node.op == ops::kFused) {
    const Graph& body = node.body->graph;
    for (NodeId n = 0; std::cmp_less(n, body.nodes.size()); ++n) {
      if (!body.is_view(n) && !only_launches(body, body.nodes[n])) return false;
    }
    return true;
  }
  const std::string_view op = without_overload(node.op);
  const auto is_mask = [&](ValueId id) {
    return graph.values[id].dtype == "bool" || graph.values[id].dtype == "uint8";
  };
  const std::vector<ValueId> read = operands(node);
  const bool waits = !node.formula.empty() || op.starts_with("aten.index_put") ||
                     node.op == "aten.pow.Scalar" ||
                     (op.starts_with("aten.masked_fill") && read.size() > 2) ||
                     (op == "aten.index" && std::any_of(read.begin() + 1, read.end(), is_mask));
  return !waits && !node.effect && op_info(node.op).has(kCapturable);
}

class Finder {
 public:
  Finder(const Graph& graph, const Program& program, const std::vector<bool>* selection)
      : graph_(graph), program_(program), selection_(selection), readers_(program.slots.size()) {
    found_.replaced_by.assign(program.steps.size(), kNone);
    for (int s = 0; std::cmp_less(s, program.steps.size()); ++s) {
      if (selection != nullptr && !(*selection)[s]) continue;
      for (const SlotId slot : program.steps[s].reads) readers_[slot].push_back(s);
    }
  }

  Stretches run(const std::string& device) {
    const std::vector<bool> recordable = find_recordable(device);
    const auto turn = static_cast<int>(program_.backward_begin);
    const int end = selection_ == nullptr ? turn : static_cast<int>(program_.steps.size());
    std::vector<int> members;
    for (int s = selection_ == nullptr ? 0 : turn; s < end; ++s) {
      if (selection_ != nullptr && !(*selection_)[s]) continue;
      if (node_of(s).op == ops::kGradient) continue;
      if (!recordable[s]) {
        add(std::exchange(members, {}));
      } else if (!members.empty() || !is_view(s)) {
        members.push_back(s);
      }
    }
    add(members);
    return std::move(found_);
  }

 private:
  [[nodiscard]] const Node& node_of(int step) const {
    return graph_.nodes[program_.steps[step].node];
  }
  [[nodiscard]] bool is_view(int step) const { return graph_.is_view(program_.steps[step].node); }

  [[nodiscard]] std::vector<bool> find_recordable(const std::string& device) const {
    std::set<std::string> unknown;
    for (const Symbol& symbol : graph_.symbols) {
      if (symbol.data_dependent) unknown.insert(symbol.name);
    }
    std::vector<bool> unfit(program_.slots.size());  // It cannot have one layout and address.
    for (std::size_t slot = 0; slot < unfit.size(); ++slot) {
      const Value& value = graph_.values[program_.slots[slot].value];
      unfit[slot] = value.kind != ValueKind::kTensor || value.device != device;
    }
    const auto is_unfit = [&](SlotId slot) { return slot != kNone && unfit[slot]; };
    std::vector<bool> recordable(program_.steps.size());
    for (int s = 0; std::cmp_less(s, recordable.size()); ++s) {
      const Step& step = program_.steps[s];
      const Node& node = node_of(s);
      const bool varies = !unknown.empty() &&
                          std::ranges::any_of(used_symbols(graph_, node), [&](const auto& name) {
                            return unknown.contains(name);
                          });
      const bool reads_unfit = std::ranges::any_of(step.reads, is_unfit);
      // A copy of a storage need not have its offset.
      if (varies || (is_view(s) && (reads_unfit || addresses_storage(node.op)))) {
        for (const SlotId slot : step.fills) {
          if (slot != kNone) unfit[slot] = true;
        }
      }
      recordable[s] = !reads_unfit && std::ranges::none_of(step.fills, is_unfit) && !step.repeat &&
                      !step.saves_random && (is_view(s) || only_launches(graph_, node));
    }
    return recordable;
  }

  void add(const std::vector<int>& members) {
    if (std::ranges::count_if(members, [&](int s) { return !is_view(s); }) < kMinKernels) return;
    const auto index = static_cast<int>(found_.all.size());
    Stretch stretch{.first = members.front()};
    for (auto s = members.rbegin(); s != members.rend(); ++s) {
      bool is_wanted_outside = false;
      for (const SlotId slot : program_.steps[*s].fills) {
        if (slot == kNone || !is_read_outside(slot, index)) continue;
        is_wanted_outside = true;
        if (!is_view(*s)) stretch.outputs.push_back({slot, escapes(slot)});
      }
      if (!is_view(*s) || !is_wanted_outside) found_.replaced_by[*s] = index;
    }

    std::set<int> steps(members.begin(), members.end());
    std::set<SlotId> inputs;
    for (std::vector<int> pending = members; !pending.empty();) {
      const Step& step = program_.steps[pending.back()];
      pending.pop_back();
      for (const SlotId slot : step.reads) {
        const int maker = program_.slots[slot].step;
        if (steps.contains(maker)) continue;
        if (program_.slots[slot].storage == slot) {
          inputs.insert(slot);
        } else {
          steps.insert(maker);
          pending.push_back(maker);
        }
      }
    }
    stretch.steps.assign(steps.begin(), steps.end());
    stretch.inputs.assign(inputs.begin(), inputs.end());
    found_.all.push_back(std::move(stretch));
  }

  [[nodiscard]] bool is_read_outside(SlotId slot, int stretch) const {
    return std::ranges::count(program_.outputs, slot) > 0 ||
           std::ranges::any_of(readers_[slot],
                               [&](int s) { return found_.replaced_by[s] != stretch; });
  }

  // PyTorch's own kernels keep no operand. A sum of gradients may pass one on, if the other is
  // absent.
  [[nodiscard]] bool escapes(SlotId slot) const {
    if (program_.slots[slot].gradient || std::ranges::count(program_.outputs, slot) > 0)
      return true;
    return std::ranges::any_of(readers_[slot], [&](int s) {
      const auto view_escapes = [&](SlotId view) { return view != kNone && escapes(view); };
      if (is_view(s)) return std::ranges::any_of(program_.steps[s].fills, view_escapes);
      return !node_of(s).op.starts_with("aten.") && node_of(s).op != ops::kFused;
    });
  }

  const Graph& graph_;
  const Program& program_;
  const std::vector<bool>* selection_;
  std::vector<std::vector<int>> readers_;  // By slot.
  Stretches found_;
};

}  // namespace

Stretches find_stretches(const Graph& graph, const Program& program, const std::string& device,
                         const std::vector<bool>* selection) {
  return Finder(graph, program, selection).run(device);
}

}  // namespace lowtide
