#include "flash_attn/recompute_rules.h"

#include <gtest/gtest.h>

#include "core/ops/op_traits.h"

namespace lowtide {
namespace {

TEST(FlashAttnRules, KnowsTheFunctionsByTheirFullNames) {
  EXPECT_TRUE(is_flash_attn_function("flash_attn.bert_padding.IndexFirstAxis"));
  EXPECT_TRUE(is_flash_attn_function("flash_attn.bert_padding.IndexPutFirstAxis"));
  EXPECT_TRUE(is_flash_attn_function("flash_attn.flash_attn_interface.FlashAttnFunc"));
  EXPECT_TRUE(is_flash_attn_function("flash_attn.flash_attn_interface.FlashAttnVarlenFunc"));
  EXPECT_TRUE(is_flash_attn_function("flash_attn.flash_attn_interface.FlashAttnQKVPackedFunc"));
  EXPECT_TRUE(
      is_flash_attn_function("flash_attn.flash_attn_interface.FlashAttnVarlenKVPackedFunc"));
  EXPECT_TRUE(is_flash_attn_function("flash_attn_interface.FlashAttnFunc"));
  EXPECT_TRUE(is_flash_attn_function("flash_attn_3.flash_attn_interface.FlashAttnVarlenFunc"));
  EXPECT_FALSE(is_flash_attn_function("FlashAttnFunc"));
  EXPECT_FALSE(is_flash_attn_function("my_model.FlashAttnFunc"));
  EXPECT_FALSE(is_flash_attn_function("flash_attn.bert_padding.IndexFirstAxisResidual"));
}

TEST(FlashAttnRules, KnowsTheForwardKernelsOnly) {
  EXPECT_TRUE(is_attention_kernel("aten._scaled_dot_product_flash_attention.default"));
  EXPECT_TRUE(is_attention_kernel("aten._scaled_dot_product_efficient_attention.default"));
  EXPECT_TRUE(is_attention_kernel("aten._scaled_dot_product_cudnn_attention.default"));
  EXPECT_TRUE(is_attention_kernel("aten._scaled_dot_product_flash_attention_for_cpu"));
  EXPECT_FALSE(is_attention_kernel("aten._scaled_dot_product_flash_attention_backward.default"));
  EXPECT_FALSE(is_attention_kernel("aten._safe_softmax.default"));
  EXPECT_FALSE(is_attention_kernel(""));
}

}  // namespace
}  // namespace lowtide
