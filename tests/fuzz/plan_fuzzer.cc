#include <cstddef>
#include <cstdint>
#include <string_view>

#include "core/error.h"
#include "recompute/plans/plan.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  try {
    lowtide::to_json(lowtide::parse_plan(bytes, "<fuzz>"));
  } catch (const lowtide::Error&) {
    return 0;  // Any other exception is a failure.
  }
  return 0;
}
