#include "core/fusion/lowering.h"

#include <gtest/gtest.h>

#include <list>
#include <random>
#include <regex>
#include <sstream>

#include "core/fusion/body_key.h"
#include "core/fusion/decompose.h"
#include "core/lru_cache.h"
#include "core/text/graph_text.h"

namespace lowtide::fusion {
namespace {

// A mean along a symbolic length, a column sum, and a symbol as a constant.
constexpr const char* kMeans = R"(
input %x: bfloat16[b, n, 64]
input %w: bfloat16[64]
forward
  %y: bfloat16[b, n, 64] = aten.mul.Tensor(%x, %w)
  %u: bfloat16[b, 1, 64] = aten.mean.dim(%y, [1], true, None)
  %c: bfloat16[b, n, 64] = aten.sub.Tensor(%y, %u, 1)
  %d: bfloat16[b, n, 64] = aten.div.Tensor(%c, b*n)
  %s: bfloat16[64] = aten.sum.dim_IntList(%d, [0, 1], false, None)
output %d
output %s
)";

// Rows of a symbolic length, which decides the lanes and the block.
constexpr const char* kSoftmax = R"(
input %x: float32[b, 4, n, n]
input %mask: float32[b, 1, n, n]
forward
  %y: float32[b, 4, n, n] = aten.add.Tensor(%x, %mask, 1)
  %p: float32[b, 4, n, n] = aten._softmax.default(%y, -1, false)
output %p
)";

// Views and a concatenation, at offsets that depend on a symbol.
constexpr const char* kRotation = R"(
input %x: float32[b, n, 8]
forward
  %y: float32[b, n, 8] = aten.tanh.default(%x)
  %head: float32[b, 1, 8] strides[8*n, 8, 1] view %y = aten.slice.Tensor(%y, 1, -1, n, 1)
  %rest: float32[b, n + -1, 8] strides[8*n, 8, 1] view %y = aten.slice.Tensor(%y, 1, 0, -1, 1)
  %z: float32[b, n, 8] = aten.cat.default([%head, %rest], 1)
output %z
)";

// The symbols come from the graph around a body, so it has no input for them.
Graph body_from(const std::string& text) {
  Graph body = parse_graph(
      "lowtide 1\nsymbol b = 2\nsymbol n = 9\nsymbol m = 9\n"
      "input %b: scalar\ninput %n: scalar\ninput %m: scalar" +
      text);
  body.inputs.erase(body.inputs.begin(), body.inputs.begin() + 3);
  return body;
}

// All but the CUDA sources.
std::string described(const LoweredBody& body) {
  std::ostringstream out;
  const auto add = [&](const auto& sizes) {
    for (const Size& size : sizes) out << size << ',';
    out << '\n';
  };
  const auto add_access = [&](const Access& access) {
    out << access.buffer << '+' << access.offset << ' ';
    add(access.strides);
  };
  add(body.program.scratch);
  for (const Loop& loop : body.program.loops) {
    out << "loop " << loop.row_axes << ' ';
    add(loop.extents);
    for (const Instruction& each : loop.instructions) {
      out << int(each.kind) << ' ' << int(each.fn) << ' ' << each.value.bits << ' ' << each.by_row
          << each.by_column << each.sweep << ::testing::PrintToString(each.arguments);
      add_access(each.access);
    }
    for (const Store& store : loop.stores) {
      out << "store " << int(store.kind) << ' ' << store.value << ' ';
      add_access(store.access);
    }
  }
  for (const Layout& layout : body.outputs) {
    add(layout.shape);
    add(layout.strides);
  }
  out << body.cuda.partial_sums << '\n';
  for (const CudaLaunch& launch : body.cuda.launches) {
    out << "launch " << launch.block[0] << ' ' << launch.block[1] << ' ';
    add(launch.grid);
    for (const auto& [buffer, value] : launch.words) out << buffer << '+' << value << ' ';
  }
  return out.str();
}

// Checks each call against lowering without a trace, and counts the lowerings that were needed.
class Rebinder {
 public:
  Rebinder(const std::string& text, int multiprocessors)
      : body_(body_from(text)), multiprocessors_(multiprocessors) {}

  [[nodiscard]] std::size_t lowerings() const { return lowerings_.size(); }

  // Each row of each operand is followed by `gap` unused elements.
  void call(std::int64_t b, std::int64_t n, std::int64_t gap = 0, bool misaligned = false) {
    SCOPED_TRACE(concat("b = ", b, ", n = ", n, ", gap = ", gap));
    CallSizes sizes{.symbols = {{"b", b}, {"n", n}}};
    std::vector<Sizes> strides;
    for (const Input& input : body_.inputs) {
      Sizes shape = Evaluator(sizes.symbols).integers(body_.values[input.value].shape);
      shape.back() += gap;
      const Sizes& added = strides.emplace_back(dense_strides(shape));
      sizes.strides.insert(sizes.strides.end(), added.begin(), added.end());
      sizes.misaligned.push_back(misaligned);
    }
    const Formula formula = decompose(body_, whole_body(body_), sizes.symbols, strides);
    LoweredBody expected{lower_to_loops(formula), formula.outputs};
    if (multiprocessors_ > 0) {
      expected.cuda = plan_for_cuda(expected.program, sizes.misaligned, {multiprocessors_});
    }

    auto at =
        std::ranges::find_if(lowerings_, [&](const auto& each) { return !!each.bind(sizes); });
    if (at == lowerings_.end())
      at = lowerings_.emplace(at, body_, sizes, CudaLimits{multiprocessors_});
    ASSERT_EQ(described(at->bind(sizes).value()), described(expected));
    ASSERT_TRUE(std::ranges::equal(at->cuda_sources(), expected.cuda.launches, {}, {},
                                   &CudaLaunch::source));
  }

 private:
  Graph body_;
  int multiprocessors_;
  std::list<Lowering> lowerings_;
};

TEST(Lowering, BindingGivesWhatLoweringAnewWould) {
  std::mt19937 random(0);
  const auto size = [&](std::int64_t least, int bits) {
    return least + static_cast<std::int64_t>(random() % (1U << (random() % bits)));
  };
  for (const char* text : {kMeans, kSoftmax, kRotation}) {
    for (const int multiprocessors : {0, 132}) {
      Rebinder rebinder(text, multiprocessors);
      for (int i = 0; i < 400 && !HasFailure(); ++i) {
        rebinder.call(size(1, 8), size(2, 16), i % 7 == 0 ? size(0, 4) : 0, i % 11 == 0);
      }
      EXPECT_LT(rebinder.lowerings(), 300);  // Else little would have been checked.
    }
  }
}

TEST(Lowering, OneServesEveryLength) {
  for (const char* text : {kMeans, kSoftmax, kRotation}) {
    Rebinder rebinder(text, 0);
    // Where the batch divides the length, the two reductions of kMeans may nest otherwise.
    for (std::int64_t n = 100; n < 400; ++n) rebinder.call(401, n);
    EXPECT_EQ(rebinder.lowerings(), 1) << text;
  }
}

TEST(Lowering, AGpuNeedsAnotherOnlyForOtherSource) {
  Rebinder rebinder(kSoftmax, 132);
  for (std::int64_t n = 260; n <= 512; n += 4) rebinder.call(3, n);
  EXPECT_EQ(rebinder.lowerings(), 1);
  rebinder.call(3, 301);  // An odd row cannot be loaded in packs.
  EXPECT_EQ(rebinder.lowerings(), 2);
}

BodyKey key_with(const std::string& pattern, const std::string& replacement) {
  return body_key(body_from(std::regex_replace(kMeans, std::regex(pattern), replacement)));
}

TEST(BodyKey, NamesDoNotCount) {
  const BodyKey key = body_key(body_from(kMeans));
  EXPECT_EQ(key_with("%y", "%other").structure, key.structure);
  EXPECT_EQ(key_with("\\(%x, %w\\)", "$& {at=\"model.py:3\"}").structure, key.structure);
  const BodyKey renamed = key_with("\\bn\\b", "m");
  EXPECT_EQ(renamed.structure, key.structure);
  EXPECT_EQ(key.symbols, (std::vector<std::string>{"b", "n"}));
  EXPECT_EQ(renamed.symbols, (std::vector<std::string>{"b", "m"}));
}

TEST(BodyKey, WhatIsComputedCounts) {
  const std::string structure = body_key(body_from(kMeans)).structure;
  for (const auto& [pattern, replacement] : {std::pair("aten.sub", "aten.add"),
                                             {"%y, %u, 1", "%u, %y, 1"},
                                             {"%y, %u, 1", "%y, %u, 2"},
                                             {"b\\*n", "n*n"},
                                             {"bfloat16", "float16"},
                                             {"64", "32"},
                                             {"output %d", "output %c"}}) {
    EXPECT_NE(key_with(pattern, replacement).structure, structure) << replacement;
  }
}

TEST(LruCache, DropsWhatWasUsedLongestAgo) {
  LruCache<int, char> cache(2);
  cache.put(1, 'a');
  cache.put(2, 'b');
  cache.find(1);
  cache.put(3, 'c');
  EXPECT_EQ(cache.find(2), nullptr);
  cache.put(1, 'd');
  EXPECT_EQ(*cache.find(1), 'd');
  EXPECT_EQ(*cache.find(3), 'c');
}

}  // namespace
}  // namespace lowtide::fusion
