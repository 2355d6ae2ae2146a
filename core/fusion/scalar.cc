#include "core/fusion/scalar.h"

#include <algorithm>
#include <array>
#include <utility>

namespace lowtide::fusion {
namespace {

constexpr auto kTypes = std::to_array<std::pair<std::string_view, int>>({{"bool", 1},
                                                                         {"int32", 4},
                                                                         {"int64", 8},
                                                                         {"float16", 2},
                                                                         {"bfloat16", 2},
                                                                         {"float32", 4},
                                                                         {"float64", 8}});

}  // namespace

Type type_named(std::string_view dtype) {
  for (std::size_t i = 0; i < kTypes.size(); ++i) {
    if (kTypes[i].first == dtype) return static_cast<Type>(i);
  }
  throw Unfusable(concat("no kernel takes ", dtype));
}

int width(Type type) {
  return kTypes[static_cast<std::size_t>(type)].second;
}

Size element_count(const Sizes& shape) {
  const auto overflows = [](std::int64_t a, std::int64_t b) -> std::int64_t {
    return __builtin_mul_overflow(a, b, &a) ? 1 : 0;
  };
  Size count = 1;
  for (const Size& size : shape) {
    if (Size::apply(overflows, count, size) != 0) throw Unfusable("a tensor is too large");
    count *= size;
  }
  return count;
}

Sizes dense_strides(const Sizes& shape) {
  Sizes strides(shape.size(), 1);
  for (std::size_t d = shape.size(); d > 1; --d) strides[d - 2] = strides[d - 1] * shape[d - 1];
  return strides;
}

std::vector<int> memory_order(const Sizes& shape, const Sizes& strides) {
  std::vector<int> order;
  for (int d = 0; std::cmp_less(d, shape.size()); ++d) {
    if (shape[d] > 1) order.push_back(d);
  }
  // A broadcast has no order in memory.
  if (std::ranges::none_of(order, [&](int d) { return strides[d] == 0; })) {
    std::ranges::stable_sort(order, std::greater<>(), [&](int d) { return strides[d]; });
  }
  return order;
}

}  // namespace lowtide::fusion
