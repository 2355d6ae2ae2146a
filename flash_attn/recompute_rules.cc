#include "flash_attn/recompute_rules.h"

#include <algorithm>

namespace lowtide {
namespace {

constexpr std::string_view kPaddingFunctions[] = {
    "flash_attn.bert_padding.IndexFirstAxis",
    "flash_attn.bert_padding.IndexPutFirstAxis",
};

// flash-attn 2, and FlashAttention-3 under its older and its newer name.
constexpr std::string_view kInterfaces[] = {
    "flash_attn.flash_attn_interface",
    "flash_attn_interface",
    "flash_attn_3.flash_attn_interface",
};

constexpr std::string_view kAttentionFunctions[] = {
    "FlashAttnFunc",       "FlashAttnKVPackedFunc",       "FlashAttnQKVPackedFunc",
    "FlashAttnVarlenFunc", "FlashAttnVarlenKVPackedFunc", "FlashAttnVarlenQKVPackedFunc",
};

}  // namespace

bool is_flash_attn_function(std::string_view qualified_name) {
  const std::size_t dot = qualified_name.rfind('.');
  return std::ranges::count(kPaddingFunctions, qualified_name) != 0 ||
         (std::ranges::count(kInterfaces, qualified_name.substr(0, dot)) != 0 &&
          std::ranges::count(kAttentionFunctions, qualified_name.substr(dot + 1)) != 0);
}

}  // namespace lowtide
