#include "flash_attn/recompute_rules.h"

#include <algorithm>

namespace lowtide {
namespace {

constexpr std::string_view kFlashAttnFunctions[] = {
    "flash_attn.bert_padding.IndexFirstAxis",
    "flash_attn.bert_padding.IndexPutFirstAxis",
    "flash_attn.flash_attn_interface.FlashAttnFunc",
    "flash_attn.flash_attn_interface.FlashAttnVarlenFunc",
};

constexpr std::string_view kAttentionKernels[] = {
    "aten._cudnn_attention_forward",
    "aten._efficient_attention_forward",
    "aten._flash_attention_forward",
    "aten._scaled_dot_product_cudnn_attention",
    "aten._scaled_dot_product_efficient_attention",
    "aten._scaled_dot_product_flash_attention",
    "aten._scaled_dot_product_flash_attention_for_cpu",
    "aten._scaled_dot_product_fused_attention_overrideable",
};

}  // namespace

bool is_flash_attn_function(std::string_view qualified_name) {
  return std::ranges::count(kFlashAttnFunctions, qualified_name) != 0;
}

bool is_attention_kernel(std::string_view op) {
  const std::size_t overload = op.find('.', op.find('.') + 1);
  return std::ranges::count(kAttentionKernels, op.substr(0, overload)) != 0;
}

}  // namespace lowtide
