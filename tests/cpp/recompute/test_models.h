#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/schedule/program.h"
#include "core/schedule/simulate.h"
#include "core/text/graph_text.h"
#include "recompute/select/memory_optimizer.h"

namespace lowtide::test {

// Every tensor has this many rows, by the symbol s0, so float32[s0, 1] takes 1 KiB.
inline constexpr int kRows = 256;
inline constexpr Bytes kKiB = 1024;

// Writes a forward pass op by op. Backward gets one node per op, which reads the gradient and what
// that op saves.
class ModelBuilder {
 public:
  using Names = std::vector<std::string>;

  struct Traits {
    Names saves;  // Arguments that backward reads.
    bool saves_result = false;
    int width = 1;
    std::string dtype = "float32";
    std::string flags;   // Such as "random".
    std::string origin;  // Where this is set, neighbours with the same one are one call.
  };

  static constexpr const char* kInput = "%x";

  std::string op(const std::string& name, const Names& arguments, Traits traits) {
    const std::string result = fresh();
    if (traits.origin.empty() || traits.origin != origin_) ++call_;
    origin_ = traits.origin;
    forward_ += concat(result, ": ", traits.dtype, "[s0, ", traits.width, "] = aten.", name,
                       ".default(", join(arguments), ") ", attributes(traits.flags));
    if (traits.saves_result) traits.saves.push_back(result);
    backward_.push_back(
        {concat("aten.", name, "_backward.default("), traits.saves, ") " + attributes("")});
    return result;
  }
  std::string op(const std::string& name, const Names& arguments) {
    return op(name, arguments, {});
  }

  // An autograd.Function that saves its arguments and its result.
  std::string python(const std::string& function, Names arguments, const std::string& flags = "") {
    const std::string context = fresh();
    const std::string result = fresh();
    origin_ = function;
    forward_ +=
        concat(context, ": context bytes 64, ", result, ": float32[s0, 1] = lowtide.python(",
               ++call_, ", [", join(arguments), "]) ", attributes(flags));
    arguments.insert(arguments.begin(), {context, result});
    backward_.push_back(
        {concat("lowtide.python_backward(", call_, ", ["), arguments, "]) " + attributes("")});
    return result;
  }

  // Calls a submodule of the current module.
  std::string module(const std::string& name, const std::string& type,
                     const std::function<std::string()>& body) {
    const int outer = scope_;
    paths_.push_back(outer == 0 ? name : paths_[outer] + '.' + name);
    scope_ = static_cast<int>(paths_.size()) - 1;
    scopes_ += concat("scope ", scope_, " \"", paths_.back(), "\" \"", type, "\" in ", outer, '\n');
    std::string result = body();
    scope_ = outer;
    return result;
  }

  std::string linear(const std::string& name, const std::string& x, int width = 1) {
    return module(name, "Linear",
                  [&] { return op("addmm", {"%w", x}, {.saves = {x}, .width = width}); });
  }

  std::string relu(const std::string& x, int width = 1) {
    return op("relu", {x}, {.saves_result = true, .width = width, .flags = "pointwise"});
  }

  // As a CPU runs it.
  std::string dropout(const std::string& x) {
    const std::string empty = op("empty_like", {x}, {.origin = "dropout"});
    const std::string mask = op("bernoulli", {empty}, {.flags = "random", .origin = "dropout"});
    const std::string scaled = op("div", {mask}, {.origin = "dropout"});
    return op("mul", {x, scaled}, {.saves = {scaled}, .origin = "dropout"});
  }

  [[nodiscard]] std::string text(const std::string& output) const {
    std::string text =
        concat("lowtide 1\nsymbol s0 = ", kRows, " label \"x_dim0\"\n", scopes_,
               "input %s0: scalar\ninput %x: float32[s0, 1]\n"
               "input %w: float32[1] parameter \"w\"\nforward\n",
               forward_, "backward\n%g0: float32[s0, 1] = lowtide.tangent(0, None)\n");
    int g = 0;
    for (auto node = backward_.rbegin(); node != backward_.rend(); ++node, ++g) {
      Names reads = node->saves;
      reads.push_back(concat("%g", g));
      text += concat("%g", g + 1, ": float32[s0, 1] = ", node->before, join(reads), node->after);
    }
    return text + concat("lowtide.gradient(1, %g", g, ")\noutput ", output, '\n');
  }

  [[nodiscard]] Graph finish(const std::string& output) const { return parse_graph(text(output)); }

 private:
  struct Backward {
    std::string before;
    Names saves;
    std::string after;
  };

  static std::string join(const Names& names) {
    std::string text;
    for (const std::string& name : names) text += text.empty() ? name : ", " + name;
    return text;
  }

  std::string fresh() { return concat("%v", values_++); }

  [[nodiscard]] std::string attributes(const std::string& flags) const {
    return concat("{scope=", scope_, ", call=", call_, ", origin=\"", origin_, '"',
                  flags.empty() ? "" : ", ", flags, "}\n");
  }

  std::string scopes_ = "scope 0 \"\" \"Model\"\n";
  std::string forward_, origin_;
  std::vector<Backward> backward_;
  Names paths_ = {""};
  int scope_ = 0;
  int values_ = 0;
  int call_ = 0;
};

enum class Attention : std::uint8_t { kKernel, kFunction, kUnsafeFunction, kUnfused };

inline std::string attend(ModelBuilder& m, const std::string& x, Attention attention) {
  const ModelBuilder::Names qkv = {m.linear("q", x), m.linear("k", x), m.linear("v", x)};
  if (attention == Attention::kKernel) {
    return m.op("_scaled_dot_product_flash_attention", qkv,
                {.saves = qkv, .saves_result = true, .origin = "scaled_dot_product_attention"});
  }
  if (attention != Attention::kUnfused) {
    return m.python("flash_attn.flash_attn_interface.FlashAttnFunc", qkv,
                    attention == Attention::kFunction ? "random" : "effect");
  }
  const std::string scores = m.op("bmm", {qkv[0], qkv[1]}, {.saves = {qkv[0], qkv[1]}});
  const std::string masked = m.op("add", {scores, ModelBuilder::kInput});
  const std::string weights = m.dropout(m.op("_softmax", {masked}, {.saves_result = true}));
  return m.op("bmm", {weights, qkv[2]}, {.saves = {weights, qkv[2]}});
}

// Pre-norm layers under "layers.N". With fused attention each stashes 16 KiB: its input, the middle
// residual, two norms, q, k, v, the attention's result, and 4 KiB on each side of the GELU.
inline Graph transformer(int layers, Attention attention = Attention::kKernel) {
  ModelBuilder m;
  const auto norm = [&](const std::string& name, const std::string& x) {
    return m.module(name, "Norm", [&] { return m.op("native_layer_norm", {x}, {.saves = {x}}); });
  };
  std::string x = m.linear("embed", ModelBuilder::kInput);
  for (int i = 0; i < layers; ++i) {
    x = m.module(concat("layers.", i), "Block", [&] {
      const std::string attention_input = norm("norm1", x);
      const std::string attended = m.module("attn", "Attention", [&] {
        return m.linear("out", attend(m, attention_input, attention));
      });
      const std::string middle = m.op("add", {x, attended});
      const std::string mlp_input = norm("norm2", middle);
      const std::string mixed = m.module("mlp", "MLP", [&] {
        const std::string up = m.linear("up", mlp_input, 4);
        return m.linear("down", m.module("act", "GELU", [&] {
          return m.op("gelu", {up}, {.saves = {up}, .width = 4, .origin = "gelu"});
        }));
      });
      return m.op("add", {middle, mixed});
    });
  }
  return m.finish(m.linear("head", x));
}

// Returns its loss and its logits.
inline constexpr std::string_view kHead = R"(lowtide 1
symbol n = 1024
input %n: scalar
input %x: float32[n, 16]
input %w: float32[4096, 16] parameter "head.weight"
input %y: int64[n]
forward
  %wt: float32[16, 4096] strides[1, 16] view %w = aten.t.default(%w)
  %z: float32[n, 4096] = aten.mm.default(%x, %wt)
  %p: float32[n, 4096] = aten._log_softmax.default(%z, 1, false)
  %loss: float32[], %count: float32[] = aten.nll_loss_forward.default(%p, %y, None, 1, -100)
backward
  %g: float32[] = lowtide.tangent(0, None)
  %gp: float32[n, 4096] = aten.nll_loss_backward.default(%g, %p, %y, None, 1, -100, %count)
  %share: float32[n, 4096] = aten._log_softmax_backward_data.default(%gp, %p, 1, "float32")
  %gz: float32[n, 4096] = lowtide.tangent(1, %share)
  %gzt: float32[4096, n] strides[1, 4096] view %gz = aten.t.default(%gz)
  %gw: float32[4096, 16] = aten.mm.default(%gzt, %x)
  lowtide.gradient(2, %gw)
  %gx: float32[n, 16] = aten.mm.default(%gz, %w)
  lowtide.gradient(1, %gx)
output %loss
output %z
)";

inline RecomputeResult apply_plan(const Graph& graph, const std::string& plan, int level = 0) {
  return optimize_memory(graph, {.plan = parse_plan(plan, "test.json"), .level = level});
}

// A plan in Lowtide's form. `rules` is what goes between the brackets.
inline std::string with_rules(const std::string& rules, int layerwise = 0) {
  return concat(R"({"version": 1, "layerwise": )", layerwise, R"(, "rules": [)", rules, "]}");
}

// "layers.0.mlp.act gelu" for each node that runs more than once, in forward order.
inline std::vector<std::string> recomputed(const Graph& graph, const Schedule& schedule) {
  std::vector<int> runs(graph.nodes.size());
  for (const NodeId n : schedule.runs) ++runs[n];
  std::vector<std::string> names;
  for (NodeId n = 0; n < std::ssize(runs); ++n) {
    const std::string& op = graph.nodes[n].op;
    const std::size_t begin = op.find('.') + 1;
    if (runs[n] > 1) {
      names.push_back(graph.module_path(n) + ' ' + op.substr(begin, op.find('.', begin) - begin));
    }
  }
  return names;
}

inline std::vector<std::string> recomputed(const Graph& graph, const std::string& plan) {
  return recomputed(graph, apply_plan(graph, plan).schedule);
}

inline MemoryForecast forecast(const Graph& graph, const Schedule& schedule) {
  return simulate(graph, lower(graph, schedule), complete_bindings(graph), default_usage(graph));
}

}  // namespace lowtide::test
