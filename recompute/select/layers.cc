#include "recompute/select/layers.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <map>
#include <numeric>
#include <string_view>
#include <tuple>
#include <utility>

namespace lowtide {
namespace {

// A chain of this many blocks is a stack of layers, even with a connection around it.
constexpr std::size_t kLongChain = 4;

NodeId forward_end(const Activations& activations) {
  const Schedule& captured = activations.captured;
  return captured.backward_begin == 0 ? 0 : captured.runs[captured.backward_begin - 1] + 1;
}

// The last forward node before `end` that reads `storage`, or kNone.
NodeId last_reader(const Activations& activations, ValueId storage, NodeId end) {
  const std::vector<NodeId>& readers = activations.flow.readers[storage];
  const auto past = std::ranges::lower_bound(readers, end);
  return past == readers.begin() ? kNone : *std::prev(past);
}

class BlockFinder {
 public:
  explicit BlockFinder(const Activations& activations)
      : activations_(activations),
        graph_(activations.graph),
        top_(static_cast<ScopeId>(graph_.scopes.size())),
        calls_(graph_.scopes.size() + 1) {
    measure_calls();
    mark_blocks();
  }

  // Empty if the blocks are too small a part of the model.
  [[nodiscard]] std::vector<Layer> layers() const {
    std::vector<Layer> layers;
    int heavy = 0;
    std::vector<ScopeId> pending = blocks_in(top_);
    std::ranges::reverse(pending);
    while (!pending.empty()) {
      const ScopeId block = pending.back();
      pending.pop_back();
      const Call& call = calls_[block];
      if (const std::vector<ScopeId> inner = blocks_in(block); is_stage(call, inner)) {
        pending.insert(pending.end(), inner.rbegin(), inner.rend());
      } else if (layers.empty() || layers.back().end <= call.begin) {
        layers.push_back({call.begin, call.end, block});
        heavy += call.heavy;
      }
    }
    if (2 * heavy < calls_[top_].heavy) layers.clear();
    return layers;
  }

 private:
  // A scope, with all that lies below it.
  struct Call {
    NodeId begin = std::numeric_limits<NodeId>::max();
    NodeId end = 0;
    int heavy = 0;          // Operations.
    bool numbered = false;  // Also set for a module that is called several times.
    bool block = false;
    std::vector<ScopeId> children;
  };

  [[nodiscard]] ScopeId or_top(ScopeId scope) const { return scope == kNone ? top_ : scope; }

  void measure_calls() {
    for (const Operation& operation : activations_.operations) {
      for (const NodeId n : operation.nodes) {
        Call& call = calls_[or_top(graph_.nodes[n].scope)];
        call.begin = std::min(call.begin, n);
        call.end = std::max(call.end, n + 1);
        if (n == operation.nodes.back() && operation.kind == OpClass::kHeavy) ++call.heavy;
      }
    }
    for (ScopeId s = top_ - 1; s >= 0; --s) {
      const Call& call = calls_[s];
      if (call.end == 0) continue;
      Call& parent = calls_[or_top(graph_.scopes[s].parent)];
      parent.begin = std::min(parent.begin, call.begin);
      parent.end = std::max(parent.end, call.end);
      parent.heavy += call.heavy;
      parent.children.push_back(s);
    }
  }

  // More than one call in the user's code. A linear layer under autocast is four nodes but one
  // call.
  [[nodiscard]] bool is_composite(const Call& call) const {
    const int first = graph_.nodes[call.begin].call;
    return call.end - call.begin > 1 &&
           (first == kNone || first != graph_.nodes[call.end - 1].call);
  }

  void mark_blocks() {
    for (const Call& parent : calls_) {
      std::map<std::string_view, int> by_type, by_path;
      for (const ScopeId s : parent.children) {
        ++by_type[graph_.scopes[s].type];
        ++by_path[graph_.scopes[s].path];
      }
      for (const ScopeId s : parent.children) {
        const auto& [path, type, unused] = graph_.scopes[s];
        Call& call = calls_[s];
        call.numbered =
            by_path[path] > 1 ||
            (!path.empty() && std::isdigit(static_cast<unsigned char>(path.back())) != 0);
        call.block = (call.numbered || by_type[type] > 1) && call.heavy > 0 && is_composite(call);
      }
    }
  }

  // The outermost blocks below `scope`, in forward order.
  [[nodiscard]] std::vector<ScopeId> blocks_in(ScopeId scope) const {
    std::vector<ScopeId> blocks;
    std::vector<ScopeId> pending = calls_[scope].children;
    while (!pending.empty()) {
      const ScopeId s = pending.back();
      pending.pop_back();
      if (calls_[s].block) {
        blocks.push_back(s);
      } else {
        pending.insert(pending.end(), calls_[s].children.begin(), calls_[s].children.end());
      }
    }
    std::ranges::sort(blocks, {}, [&](ScopeId s) { return calls_[s].begin; });
    return blocks;
  }

  [[nodiscard]] bool is_stage(const Call& outer, const std::vector<ScopeId>& inner) const {
    int heavy = 0;
    for (const ScopeId s : inner) heavy += calls_[s].heavy;
    if (inner.size() < 2 || 2 * heavy <= outer.heavy || !is_chain(inner)) return false;
    if (inner.size() >= kLongChain) return true;
    const bool alike = std::ranges::all_of(inner, [&](ScopeId s) {
      return calls_[s].numbered && graph_.scopes[s].type == graph_.scopes[inner.front()].type;
    });
    return alike && !is_bypassed(outer, calls_[inner.front()], calls_[inner.back()]);
  }

  // Each block depends on the one before it. The experts of a mixture do not.
  [[nodiscard]] bool is_chain(const std::vector<ScopeId>& blocks) const {
    for (std::size_t i = 1; i < blocks.size(); ++i) {
      if (!depends_on(calls_[blocks[i]], calls_[blocks[i - 1]])) return false;
    }
    return true;
  }

  [[nodiscard]] bool depends_on(const Call& later, const Call& earlier) const {
    std::vector<bool> derived(std::max(later.end - earlier.end, 0));  // From `earlier.end` on.
    for (NodeId n = earlier.end; n < later.end; ++n) {
      derived[n - earlier.end] = std::ranges::any_of(activations_.flow.reads[n], [&](ValueId v) {
        const NodeId source = activations_.producer(v);
        return source >= earlier.end ? derived[source - earlier.end] : source >= earlier.begin;
      });
      if (n >= later.begin && derived[n - earlier.end]) return true;
    }
    return false;
  }

  // Whether `outer` has a residual connection around its chain: something that the first block
  // reads, or that `outer` makes before it, is read again after the last block.
  [[nodiscard]] bool is_bypassed(const Call& outer, const Call& first, const Call& last) const {
    const auto bypasses = [&](ValueId storage) {
      return activations_.producer(storage) < first.begin &&
             graph_.values[storage].dtype.find("float") != std::string::npos &&
             last_reader(activations_, storage, outer.end) >= last.end;
    };
    for (NodeId n = outer.begin; n < first.end; ++n) {
      const Dataflow& flow = activations_.flow;
      if (std::ranges::any_of(n < first.begin ? flow.writes[n] : flow.reads[n], bypasses)) {
        return true;
      }
    }
    return false;
  }

  const Activations& activations_;
  const Graph& graph_;
  ScopeId top_;  // Stands above every scope.
  std::vector<Call> calls_;
};

// By forward node: the bytes that cross a cut before it, and the part that eager does not stash.
struct CutCosts {
  std::vector<Bytes> all, unstashed;
};

CutCosts cut_costs(const Activations& activations, NodeId end) {
  CutCosts costs{std::vector<Bytes>(end + 1), std::vector<Bytes>(end + 1)};
  for (NodeId n = 0; n < end; ++n) {
    for (const ValueId storage : activations.flow.writes[n]) {
      const NodeId last = last_reader(activations, storage, end);
      if (last == kNone) continue;
      const auto add_to = [&](std::vector<Bytes>& changes) {
        changes[n + 1] += activations.captured_bytes[storage];
        changes[last + 1] -= activations.captured_bytes[storage];
      };
      add_to(costs.all);
      if (!activations.stashed[storage]) add_to(costs.unstashed);
    }
  }
  std::partial_sum(costs.all.begin(), costs.all.end(), costs.all.begin());
  std::partial_sum(costs.unstashed.begin(), costs.unstashed.end(), costs.unstashed.begin());
  return costs;
}

std::vector<Layer> find_segments(const Activations& activations) {
  const NodeId end = forward_end(activations);
  if (end == 0) return {};
  std::vector<double> stashed_before(end + 1);  // Bytes, by node.
  int tensors = 0;
  for (NodeId n = 0; n < end; ++n) {
    Bytes bytes = 0;
    for (const ValueId storage : activations.flow.writes[n]) {
      if (activations.stashed[storage]) bytes += activations.captured_bytes[storage];
    }
    tensors += bytes > 0 ? 1 : 0;
    stashed_before[n + 1] = stashed_before[n] + static_cast<double>(bytes);
  }

  // Cut k belongs after k equal shares of the stashed bytes. It may move by half a share.
  const auto shares = static_cast<int>(std::sqrt(tensors));
  const CutCosts costs = cut_costs(activations, end);
  std::map<long, std::tuple<Bytes, Bytes, double, NodeId>> cuts;
  for (NodeId n = 1; n < end && shares > 1; ++n) {
    const double place = shares * stashed_before[n] / stashed_before[end];
    const long k = std::lround(place);
    if (k == 0 || k == shares) continue;
    const std::tuple cut(costs.all[n], costs.unstashed[n], std::abs(place - static_cast<double>(k)),
                         n);
    auto& best = cuts.try_emplace(k, cut).first->second;
    best = std::min(best, cut);
  }

  std::vector<Layer> segments = {{0, end}};
  for (const auto& [k, cut] : cuts) {
    segments.back().end = std::get<NodeId>(cut);
    segments.push_back({std::get<NodeId>(cut), end});
  }
  return segments;
}

}  // namespace

std::vector<Layer> find_layers(const Activations& activations) {
  std::vector<Layer> layers = BlockFinder(activations).layers();
  return layers.empty() ? find_segments(activations) : layers;
}

}  // namespace lowtide
