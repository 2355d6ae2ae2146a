#pragma once

#include <string_view>

// Which forms of flash attention are known to be safe to run twice.
namespace lowtide {

// True for the autograd.Functions of flash-attn 2 and FlashAttention-3, named with their module:
// "flash_attn.flash_attn_interface.FlashAttnFunc". They change no input, and draw their dropout
// from PyTorch's generator, so a second run from the saved state gives the same results. A trial
// cannot show that, since without dropout they save a random state that they never wrote.
bool is_flash_attn_function(std::string_view qualified_name);

}  // namespace lowtide
