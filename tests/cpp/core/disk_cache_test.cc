#include "core/io/disk_cache.h"

#include <gtest/gtest.h>

#include <chrono>
#include <thread>
#include <vector>

#include "core/io/files.h"
#include "tests/cpp/core/scratch_folder.h"

namespace lowtide {
namespace {

namespace fs = std::filesystem;

TEST(DiskCache, ServesAnEntryForItsKindKeyAndContextAlone) {
  const ScratchFolder folder;
  const std::string bytes("a\0b\n", 4);
  DiskCache(folder / "new/cache", "torch 1").put("plan", "key", bytes);
  const DiskCache cache(folder / "new/cache", "torch 1");
  EXPECT_EQ(cache.get("plan", "key"), bytes);
  EXPECT_FALSE(cache.get("plan", "key2"));
  EXPECT_FALSE(cache.get("costs", "key"));
  EXPECT_FALSE(DiskCache(folder / "new/cache", "torch 2").get("plan", "key"));
  EXPECT_EQ(cache.counts().hits, 1);
  EXPECT_EQ(cache.counts().misses, 2);
}

TEST(DiskCache, ReadsTheVersionOneSample) {
  const ScratchFolder folder;
  fs::copy(LOWTIDE_SOURCE_DIR "/tests/samples/cache_v1", folder.path());
  EXPECT_EQ(DiskCache(folder.path(), "context").get("sample", "key"), "contents");
}

TEST(DiskCache, AnyDamageIsAMissAndIsRepaired) {
  const ScratchFolder folder;
  const DiskCache cache(folder.path());
  cache.put("plan", "key", "the contents of the entry");
  const std::string name = *folder.names().begin();
  const std::string whole = read_file(folder / name, 1000);
  for (std::size_t at = 0; at < whole.size(); ++at) {
    std::string flipped = whole;
    flipped[at] ^= 1;
    for (const std::string& damaged : {flipped, whole.substr(0, at)}) {
      folder.write(name, damaged);
      ASSERT_FALSE(cache.get("plan", "key")) << at;
    }
  }
  cache.put("plan", "key", "again");
  EXPECT_EQ(cache.get("plan", "key"), "again");
}

TEST(DiskCache, DropsWhatWasUnusedLongestAndNoOtherFile) {
  const ScratchFolder folder;
  folder.write("model.onnx", std::string(100000, 'x'));
  const DiskCache cache(folder.path(), "", Bytes{3} * 4096);
  for (const char* key : {"a", "b", "c"}) cache.put("plan", key, key);
  for (const std::string& name : folder.names()) {
    fs::last_write_time(folder / name, fs::file_time_type::clock::now() - std::chrono::hours(1));
  }
  ASSERT_TRUE(cache.get("plan", "a") && cache.get("plan", "c"));
  cache.put("plan", "d", "d");
  cache.put("plan", "too large", std::string(20000, 'x'));
  EXPECT_FALSE(cache.get("plan", "b"));
  EXPECT_TRUE(cache.get("plan", "a") && cache.get("plan", "c") && cache.get("plan", "d"));
  EXPECT_EQ(folder.names().size(), 4);
  EXPECT_TRUE(folder.names().contains("model.onnx"));
}

TEST(DiskCache, AFolderThatCannotBeWrittenIsNoError) {
  const ScratchFolder folder;
  folder.write("file", "");
  const DiskCache cache(folder / "file");
  cache.put("plan", "key", "contents");
  EXPECT_FALSE(cache.get("plan", "key"));
  EXPECT_EQ(cache.counts().failed_writes, 1);
}

TEST(DiskCache, WritersOfOneKeyNeverShowAMixture) {
  const ScratchFolder folder;
  DiskCache(folder.path()).put("plan", "key", std::string(50000, 'a'));
  std::vector<std::jthread> ranks;
  for (const char letter : {'a', 'b', 'c', 'd'}) {
    ranks.emplace_back([&, letter] {
      const DiskCache cache(folder.path());
      for (int turn = 0; turn < 25; ++turn) {
        cache.put("plan", "key", std::string(50000, letter));
        const std::string read = cache.get("plan", "key").value_or("?");
        EXPECT_EQ(read, std::string(50000, read.front()));
      }
    });
  }
  ranks.clear();
  EXPECT_EQ(folder.names().size(), 1);
}

}  // namespace
}  // namespace lowtide
