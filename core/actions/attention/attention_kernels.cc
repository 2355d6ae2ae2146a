#include "core/actions/attention/attention_kernels.h"

#include <algorithm>
#include <utility>

namespace lowtide {
namespace {

using arg::flag;
using arg::number;
using arg::value;

// As torch.empty_like lays it out. The runtime corrects a wrong guess.
ValueId declare_like(NodeBuilder& build, ValueId model) {
  const Value type = build.type(model);
  return type.strides[1] == type.shape[3] ? build.declare_interleaved(type.dtype, type.shape)
                                          : build.declare(type.dtype, type.shape);
}

void add_kernel(NodeBuilder& build, const AttentionCall& call, std::string op,
                std::vector<Argument> arguments, std::vector<ValueId> results) {
  const Value query = build.type(call.query);
  const Value value = build.type(call.value);
  const Expr per_key = Expr(kFormulaScoreCopies * kFewestFormulaRows) +
                       (query.shape[3] + value.shape[3]) * kFormulaOperandCopies;
  const Bytes bytes = element_bytes(query.dtype);
  const Expr fewest = value.shape[2] * per_key * std::max<Bytes>(bytes, sizeof(float));
  build.add({.op = std::move(op),
             .arguments = std::move(arguments),
             .results = std::move(results),
             .scratch = Expr::call(
                 "max", {product(query.shape) * (kFormulaWorkspaceShare * bytes), fewest}),
             .formula = call.formula.text()});
}

}  // namespace

ValueId kernel_bias(NodeBuilder& build, AttentionKernel kernel, ValueId bias,
                    const std::vector<Expr>& scores) {
  if (kernel == AttentionKernel::kCpuFlash) return bias;
  // Its rows must start at multiples of 8 elements, and the kernel does not broadcast.
  const Expr extra = rounded_up(scores[3], 8) - scores[3];
  if (extra != 0) bias = build.narrow(build.pad(bias, {0, 0, 0, extra}), 3, scores[3]);
  return build.expand(bias, scores);
}

std::vector<ValueId> add_attention(NodeBuilder& build, const AttentionCall& call) {
  const Value query = build.type(call.query);
  const std::vector<Expr> rows(query.shape.begin(), query.shape.end() - 1);
  const Argument no_dropout = number(Expr::real(0));
  const Argument scale = number(Expr::real(call.scale));
  std::vector<Argument> arguments{value(call.query), value(call.key), value(call.value)};
  std::vector<ValueId> saved;
  switch (call.kernel) {
    case AttentionKernel::kCpuFlash:
      saved = {declare_like(build, call.query),
               build.declare_interleaved(query.dtype == "float64" ? "float64" : "float32", rows)};
      arguments.insert(arguments.end(), {no_dropout, flag(call.causal), value(call.bias), scale});
      add_kernel(build, call, "aten._scaled_dot_product_flash_attention_for_cpu.default", arguments,
                 saved);
      break;
    case AttentionKernel::kCudaFlash:
      saved = {declare_like(build, call.query), build.declare("float32", rows),
               build.declare("uint64", {2}), build.declare("uint64", {})};
      arguments.insert(arguments.end(), {no_dropout, flag(call.causal), flag(false), scale});
      add_kernel(build, call, "aten._scaled_dot_product_flash_attention.default", arguments,
                 {saved[0], saved[1], kNone, kNone, kNone, kNone, saved[2], saved[3], kNone});
      break;
    case AttentionKernel::kCudaEfficient:
      saved = {build.declare_interleaved(
                   query.dtype, {rows[0], rows[1], rows[2], build.type(call.value).shape[3]}),
               build.declare("float32", {rows[0], rows[1], rounded_up(rows[2], 32)}),
               build.declare("int64", {}), build.declare("int64", {})};
      arguments.insert(arguments.end(),
                       {value(call.bias), flag(true), no_dropout, flag(call.causal), scale});
      add_kernel(build, call, "aten._scaled_dot_product_efficient_attention.default", arguments,
                 saved);
      break;
  }
  return saved;
}

std::array<ValueId, 3> add_attention_backward(NodeBuilder& build, const AttentionCall& call,
                                              const std::vector<ValueId>& saved, ValueId gradient) {
  std::vector<Argument> arguments{value(gradient)};
  std::vector<ValueId> results;
  for (const ValueId input : {call.query, call.key, call.value}) {
    const Value type = build.type(input);
    arguments.push_back(value(input));
    results.push_back(call.kernel == AttentionKernel::kCudaFlash
                          ? declare_like(build, input)
                          : build.declare_interleaved(type.dtype, type.shape));
  }
  const Argument no_dropout = number(Expr::real(0));
  const Argument scale = number(Expr::real(call.scale));
  switch (call.kernel) {
    case AttentionKernel::kCpuFlash:
      arguments.insert(arguments.end(), {value(saved[0]), value(saved[1]), no_dropout,
                                         flag(call.causal), value(call.bias), scale});
      add_kernel(build, call, "aten._scaled_dot_product_flash_attention_for_cpu_backward.default",
                 arguments, results);
      break;
    case AttentionKernel::kCudaFlash:
      arguments.insert(
          arguments.end(),
          {value(saved[0]), value(saved[1]), value(kNone), value(kNone),
           number(build.type(call.query).shape[2]), number(build.type(call.key).shape[2]),
           no_dropout, flag(call.causal), value(saved[2]), value(saved[3]), scale});
      add_kernel(build, call, "aten._scaled_dot_product_flash_attention_backward.default",
                 arguments, results);
      break;
    case AttentionKernel::kCudaEfficient: {
      const Argument wanted{Argument::List{flag(true), flag(true), flag(true), flag(false)}};
      arguments.insert(arguments.end(),
                       {value(call.bias), value(saved[0]), value(saved[1]), value(saved[2]),
                        value(saved[3]), no_dropout, wanted, flag(call.causal), scale});
      add_kernel(build, call, "aten._scaled_dot_product_efficient_attention_backward.default",
                 arguments, {results[0], results[1], results[2], kNone});
      break;
    }
  }
  return {results[0], results[1], results[2]};
}

}  // namespace lowtide
