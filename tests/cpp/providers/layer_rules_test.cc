#include "core/providers/layer_rules.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "core/providers/provider.h"
#include "core/providers/setting.h"

namespace lowtide {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::string device_for(std::string_view text, std::string_view annotation) {
  const LayerRules rules(text);
  const int index = rules.match(annotation);
  return index == kNone ? "none" : rules.rules()[index].device;
}

TEST(LayerRules, GiveOnnxRuntimesDocumentedResults) {
  constexpr std::string_view kExample = "gpu(encoder, =head); cpu(=final_output)";
  EXPECT_EQ(device_for(kExample, "encoder.3"), "gpu");
  EXPECT_EQ(device_for(kExample, "head"), "gpu");
  EXPECT_EQ(device_for(kExample, "head.bias"), "none");
  EXPECT_EQ(device_for(kExample, "Encoder"), "none");
  EXPECT_EQ(device_for(kExample, "final_output"), "cpu");
  EXPECT_EQ(device_for("gpu(layer1); cpu(layer10)", "layer10"), "gpu");
  EXPECT_EQ(device_for("cpu(layer10); gpu(layer1)", "layer10"), "cpu");
  EXPECT_EQ(device_for("gpu(enc); cpu(=enc.3)", "enc.3"), "gpu");
  EXPECT_EQ(device_for("cpu(=enc.3); gpu(enc)", "enc.3"), "gpu");
  EXPECT_EQ(device_for("cpu(=a); gpu(a)", "a"), "gpu");
  EXPECT_EQ(device_for(" ;\n cpu ( , = a ,, ) b; ;gpu()", "a"), "cpu");
  EXPECT_EQ(device_for("cpu(a) gpu(b)", "b"), "none");
}

TEST(LayerRules, WarnOfWhatHasNoEffect) {
  EXPECT_THAT(LayerRules("gpu(enc); cpu(=enc.3, dec)").warnings(),
              ElementsAre(HasSubstr("cpu(=enc.3) never applies, since gpu(enc)")));
  EXPECT_THAT(LayerRules("cpu(a) gpu(b)").warnings(), ElementsAre(HasSubstr("Is a ; missing?")));
  EXPECT_THAT(LayerRules("cpu(layer10); gpu(layer1)").warnings(), ElementsAre());
}

TEST(LayerRules, FaultsHaveAPositionAndACause) {
  const std::tuple<std::string, std::size_t, std::string> faults[] = {
      {"gpu", 3, "a ( must follow"},
      {"cpu(a); gpu(b", 11, "never closed"},
      {"gpu)a(", 3, "no ( before it"},
      {"cpu(a);  (b)", 9, "a device must come"},
      {"gpu(a); cpu(b, a)", 15, "listed twice"},
      {"gpu(=a, = a)", 8, "listed twice"},
      {std::string(kMaxRuleBytes + 1, ';'), 0, "longer than 1 MiB"}};
  for (const auto& [text, offset, cause] : faults) {
    try {
      const LayerRules rules(text);
      ADD_FAILURE() << text;
    } catch (const SettingError& error) {
      EXPECT_EQ(error.offset(), offset) << text;
      EXPECT_THAT(error.what(), HasSubstr(cause));
    }
  }
}

TEST(LayerRules, MatchAsAScanFromTheLeftDoes) {
  std::mt19937 random(1);
  const auto word = [&] {
    std::string text;
    for (auto length = 1 + (random() % 4); length > 0; --length) text += "abc"[random() % 3];
    return text;
  };
  for (int round = 0; round < 300; ++round) {
    std::set<std::string> seen;
    std::string text = "gpu(";
    for (int i = 0; i < 8; ++i) {
      const std::string item = (random() % 2 == 0 ? "=" : "") + word();
      if (seen.insert(item).second) text += item + ",";
    }
    const LayerRules rules(text + ")");
    const std::string annotation = word();
    int expected = kNone;
    for (const bool exact : {false, true}) {
      for (int i = 0; expected == kNone && i < std::ssize(rules.rules()); ++i) {
        const LayerRule& rule = rules.rules()[i];
        const bool matches = exact ? annotation == rule.text : annotation.starts_with(rule.text);
        if (rule.exact == exact && matches) expected = i;
      }
    }
    ASSERT_EQ(rules.match(annotation), expected) << text << " " << annotation;
  }
}

TEST(Providers, AreFoundByOnnxRuntimesWordsForDevices) {
  const std::vector<Provider> providers{{"CUDAExecutionProvider", "cuda:0", true, 0, "nvidia"},
                                        {"CUDAExecutionProvider:1", "cuda:1", true, 1, "nvidia"},
                                        {"CPUExecutionProvider", "cpu"}};
  const std::pair<std::string_view, int> cases[] = {{"GPU", 0},
                                                    {"gpu:1", 1},
                                                    {"gpu:2", kNone},
                                                    {"gpu:NVIDIA", 0},
                                                    {"gpu:amd", kNone},
                                                    {"cuda:1", 0},
                                                    {"accelerator", 0},
                                                    {"Cpu", 2},
                                                    {"npu", kNone},
                                                    {"dml", kNone},
                                                    {"fpga", kNone},
                                                    {"CPUExecutionProvider", 2},
                                                    {"cpuexecutionprovider", kNone}};
  for (const auto& [word, index] : cases) EXPECT_EQ(find_provider(providers, word), index) << word;
  for (const Provider& provider : providers) EXPECT_TRUE(compiles(provider.name));
  EXPECT_TRUE(compiles(""));
  EXPECT_FALSE(compiles(kCopyProvider));
}

}  // namespace
}  // namespace lowtide
