// Operands are [batch, head, position, feature]. Keys and values may have fewer heads than queries.
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include <cmath>

#include "tests/simgpu/aten/formulas.h"

namespace simgpu {
namespace {

using at::Tensor;

class Attention {
 public:
  explicit Attention(const OpCall& call)
      : is_flash(call.name().find("flash") != std::string_view::npos),
        query(call.tensor("query")),
        sharing(query.size(1) / call.tensor("key").size(1)),
        key(call.tensor("key").repeat_interleave(sharing, 1)),
        value(call.tensor("value").repeat_interleave(sharing, 1)),
        bias(call.tensor("attn_bias")),
        scale(call["scale"].toOptional<double>().value_or(1 / std::sqrt(query.size(3)))),
        dropout(call["dropout_p"].toDouble()),
        scores(query.matmul(key.mT()) * scale) {
    if (bias.defined()) scores += bias;
    if (!call["is_causal"].toBool()) return;
    // The flash kernel lines the last query up with the last key, and the others the first ones.
    const std::int64_t lead = is_flash ? key.size(2) - query.size(2) : 0;
    scores.masked_fill_(at::ones(scores.sizes().slice(2), at::kBool).triu(lead + 1), -INFINITY);
  }

  // What dropout multiplies each probability by.
  [[nodiscard]] Tensor dropout_factors(PhiloxState random) const {
    if (dropout == 0) return at::ones({});
    return at::empty_like(scores).bernoulli_(1 - dropout, random.generator()) / (1 - dropout);
  }

  // The kernels keep one log-sum-exp for each query, in rows that may be padded.
  [[nodiscard]] Tensor unpadded(const Tensor& log_sums) const {
    return log_sums.flatten(2).narrow(2, 0, query.size(2)).unsqueeze(3);
  }

  // Where the seed and the offset wait for backward. The flash kernel has both in its first tensor.
  [[nodiscard]] std::pair<std::int64_t*, std::int64_t*> random_words(const Tensor& seed,
                                                                     const Tensor& offset) const {
    auto* first = static_cast<std::int64_t*>(seed.data_ptr());
    return {first, is_flash ? first + 1 : static_cast<std::int64_t*>(offset.data_ptr())};
  }

  [[nodiscard]] Tensor sum_shared_heads(const Tensor& gradient) const {
    return gradient.unflatten(1, {-1, sharing}).sum(2);
  }

  bool is_flash;
  Tensor query;
  std::int64_t sharing;  // Query heads for each head of keys.
  Tensor key, value, bias;
  double scale, dropout;
  Tensor scores;
};

}  // namespace

Values attention_forward(const OpCall& call) {
  const Attention attention(call);
  Tensor log_sums = attention.scores.logsumexp(3, /*keepdim=*/true);
  log_sums.masked_fill_(log_sums.isneginf(), 0);  // A query that sees no key gets zeros.
  if (const Tensor& kept = call.outputs[1].toTensor(); kept.defined() && kept.numel() > 0) {
    kept.zero_();
    attention.unpadded(kept).copy_(log_sums);
  }
  if (attention.dropout > 0) {
    const std::size_t at = call.name().find("efficient") != std::string_view::npos ? 2 : 6;
    const auto [seed, offset] =
        attention.random_words(call.outputs[at].toTensor(), call.outputs[at + 1].toTensor());
    *seed = call.random.seed;
    *offset = call.random.offset;
  }
  const Tensor probabilities = (attention.scores - log_sums).exp();
  return {(probabilities * attention.dropout_factors(call.random)).matmul(attention.value)};
}

Values attention_backward(const OpCall& call) {
  const Attention attention(call);
  PhiloxState random;
  if (attention.dropout > 0) {
    const auto [seed, offset] =
        attention.random_words(call.tensor("philox_seed"), call.tensor("philox_offset"));
    random = {*seed, *offset};
  }
  const Tensor factors = attention.dropout_factors(random);
  const Tensor probabilities =
      (attention.scores - attention.unpadded(call.tensor("logsumexp"))).exp();
  const Tensor to_output = call.tensor(0);
  const Tensor to_probabilities = to_output.matmul(attention.value.mT()) * factors;
  const Tensor to_scores =
      probabilities *
      (to_probabilities - (to_output * call.tensor("out")).sum(3, /*keepdim=*/true));
  return {to_scores.matmul(attention.key) * attention.scale,
          attention.sum_shared_heads(to_scores.mT().matmul(attention.query) * attention.scale),
          attention.sum_shared_heads((probabilities * factors).mT().matmul(to_output)),
          attention.bias.defined() ? to_scores.sum_to_size(attention.bias.sizes()) : Tensor()};
}

}  // namespace simgpu
