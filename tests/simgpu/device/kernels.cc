#include "tests/simgpu/device/kernels.h"

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <regex>
#include <set>
#include <span>
#include <sstream>
#include <vector>

#include "core/fusion/cuda_source.h"
#include "tests/simgpu/device/memory.h"
#include "tests/simgpu/device/stream.h"
#include "tests/simgpu/emulator/emulator.h"

namespace simgpu {
namespace {

constexpr unsigned kWarpThreads = 32, kMaxGridRows = 65535;
// In a dry run, a generated kernel over more elements than this is only timed.
constexpr double kLargestDryLoop = 1 << 16;

// For each row and column. An access that does not depend on the row is served from the cache.
double bytes_per_element(const std::string& source) {
  if (source.starts_with("// A hash of contents")) return sizeof(std::int64_t);
  static const std::regex access(R"(\(\(([\w ]+)\*\)w\.at\[\d+\] \+ \(0 \+ i0\b)");
  static const std::map<std::string, int> widths{
      {"unsigned char", 1}, {"Half", 2},   {"BFloat16", 2}, {"int", 4},
      {"float", 4},         {"double", 8}, {"long long", 8}};
  double bytes = 0;
  std::istringstream body(source.substr(source.find("__global__")));
  for (std::string line; std::getline(body, line);) {
    std::smatch match;
    const bool is_per_column = line.find("[V]") != line.npos || line.find("LANES") != line.npos;
    if (is_per_column && std::regex_search(line, match, access)) bytes += widths.at(match[1]);
  }
  return bytes;
}

// Its first two words are the numbers of rows and columns.
class GeneratedKernel final : public Kernel {
 public:
  explicit GeneratedKernel(std::string source)
      : source_(std::move(source)), bytes_per_element_(bytes_per_element(source_)) {
    constexpr std::string_view kWords = "struct Words { long long at[";
    words_ = std::stoul(source_.substr(source_.find(kWords) + kWords.size()));
  }

  cudaError_t launch(Extent grid, Extent block, void** parameters, cudaStream_t stream) override {
    const unsigned threads = block.x * block.y;
    if (grid.x == 0 || grid.y == 0 || grid.y > kMaxGridRows || threads == 0 ||
        threads > kMaxBlockThreads || threads % kWarpThreads != 0) {
      return fail(cudaErrorInvalidValue, "a launch has an invalid grid or block");
    }
    const auto* first = static_cast<const std::int64_t*>(parameters[0]);
    const double elements = static_cast<double>(first[0]) * static_cast<double>(first[1]);
    Work work{kKernelLatency + (elements * bytes_per_element_ / kMemoryBytesPerSecond)};
    if (!settings().is_dry || (elements <= kLargestDryLoop && !is_floating_only())) {
      work.run = [this, grid, block, words = std::vector(first, first + words_)] {
        if (code_ == nullptr) code_ = compile_for_host({&source_, 1}, SIMGPU_KERNEL_CACHE).front();
        emulate(code_, words.data(), grid, block);
      };
    }
    Stream::of(stream).launch(std::move(work));
    return cudaSuccess;
  }

 private:
  // Then nothing that a dry run computes depends on it, and compiling it would be wasted.
  [[nodiscard]] bool is_floating_only() const {
    return source_.find("(unsigned char*)") == std::string::npos;
  }

  std::string source_;
  double bytes_per_element_;
  std::size_t words_ = 0;
  HostKernel code_ = nullptr;
};

template <typename T>
T read_at(std::string_view bytes, std::size_t offset) {
  T value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value, offset);
  return value;
}

bool is_cubin(const void* data) {
  return std::strncmp(static_cast<const char*>(data), ELFMAG, SELFMAG) == 0;
}

std::string_view section_named(std::string_view cubin, const std::string& name) {
  const auto file = read_at<Elf64_Ehdr>(cubin, 0);
  const auto section = [&](std::size_t k) {
    return read_at<Elf64_Shdr>(cubin, file.e_shoff + (k * file.e_shentsize));
  };
  for (std::size_t k = 0; k < file.e_shnum; ++k) {
    if (name == &cubin.at(section(file.e_shstrndx).sh_offset + section(k).sh_name)) {
      return cubin.substr(section(k).sh_offset, section(k).sh_size);
    }
  }
  return {};
}

// The positions of the parameters that are as wide as a pointer. A cubin lists each parameter in a
// record of the section .nv.info.<kernel>, which `cuobjdump -elf` shows as EIATTR_KPARAM_INFO.
std::vector<int> wide_parameters(std::string_view cubin, const std::string& kernel) {
  struct Header {
    std::uint8_t format, attribute;
    std::uint16_t bytes;  // That follow, if the format is kSized.
  };
  struct Parameter {
    std::uint32_t index;
    std::uint16_t position, offset;
    std::uint32_t flags;  // The size is in the bits from 18 up.
  };
  constexpr std::uint8_t kSized = 4, kParameterInfo = 0x17;
  const std::string_view records = section_named(cubin, ".nv.info." + kernel);
  std::vector<int> positions;
  for (std::size_t at = 0; at < records.size();) {
    const auto header = read_at<Header>(records, at);
    at += sizeof header;
    if (header.format != kSized) continue;
    const auto parameter = read_at<Parameter>(records, at);
    if (header.attribute == kParameterInfo && parameter.flags >> 18U == sizeof(void*)) {
      positions.push_back(parameter.position);
    }
    at += header.bytes;
  }
  return positions;
}

// It is timed as one pass over each block of memory that it is given.
class ForeignKernel final : public Kernel {
 public:
  ForeignKernel(const std::string& image, std::string name)
      : name_(std::move(name)),
        pointers_(is_cubin(image.c_str()) ? wide_parameters(image, name_) : std::vector<int>()) {}

  cudaError_t launch(Extent /*grid*/, Extent /*block*/, void** parameters,
                     cudaStream_t stream) override {
    std::set<std::uintptr_t> addresses;
    for (const int position : pointers_) {
      addresses.insert(*static_cast<const std::uintptr_t*>(parameters[position]));
    }
    double bytes = 0;
    for (const std::uintptr_t at : addresses) bytes += static_cast<double>(bytes_in_block_from(at));
    Stream::of(stream).launch({kKernelLatency + (bytes / kMemoryBytesPerSecond)});
    return lack_values("the kernel " + name_);
  }

 private:
  std::string name_;
  std::vector<int> pointers_;
};

}  // namespace

std::string_view module_image(const void* data) {
  const auto* bytes = static_cast<const char*>(data);
  if (!is_cubin(data)) return bytes;
  const auto file = read_at<Elf64_Ehdr>({bytes, sizeof(Elf64_Ehdr)}, 0);
  return {bytes, std::max(file.e_shoff + (std::size_t{file.e_shnum} * file.e_shentsize),
                          file.e_phoff + (std::size_t{file.e_phnum} * file.e_phentsize))};
}

std::unique_ptr<Kernel> load_kernel(const std::string& image, const std::string& name) {
  if (name == lowtide::fusion::kCudaKernelName) return std::make_unique<GeneratedKernel>(image);
  return std::make_unique<ForeignKernel>(image, name);
}

}  // namespace simgpu
