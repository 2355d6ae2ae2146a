#include "orttraining/kernels/nvrtc.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>

#include <array>
#include <filesystem>

#include "orttraining/kernels/shared_library.h"

namespace lowtide::cuda {
namespace {

// PyTorch's wheels bring NVRTC in packages beside their own.
std::vector<std::string> library_paths() {
  std::vector<std::string> paths;
  Dl_info c10{};
  dladdr(reinterpret_cast<const void*>(&c10::GetCPUAllocator), &c10);
  const std::filesystem::path packages =
      std::filesystem::path(c10.dli_fname != nullptr ? c10.dli_fname : "").parent_path() / "../..";
  for (const int major : {13, 12}) {
    const std::string name = concat("libnvrtc.so.", major);
    paths.push_back(name);
    for (const std::string& package : {concat("cu", major), std::string("cuda_nvrtc")}) {
      paths.push_back(packages / "nvidia" / package / "lib" / name);
    }
  }
  return paths;
}

const SharedLibrary& nvrtc() {
  static const SharedLibrary library(library_paths());
  return library;
}

template <typename... Arguments>
void call_nvrtc(const char* name, Arguments... arguments) {
  if (const int status = nvrtc().call(name, arguments...); status != 0) {
    throw Error(concat(name, ": ", nvrtc().call<const char*>("nvrtcGetErrorString", status)));
  }
}

std::string fetch(const std::string& getter, void* program) {
  std::size_t size = 0;
  call_nvrtc((getter + "Size").c_str(), program, &size);
  std::string bytes(size, '\0');
  call_nvrtc(getter.c_str(), program, bytes.data());
  return bytes;
}

}  // namespace

std::string compiler_version() {
  int major = 0;
  int minor = 0;
  call_nvrtc("nvrtcVersion", &major, &minor);
  return concat(major, '.', minor);
}

std::string compile(const std::string& source, int capability) {
  void* program = nullptr;
  const char* const* no_headers = nullptr;
  call_nvrtc("nvrtcCreateProgram", &program, source.c_str(), "fused.cu", 0, no_headers, no_headers);
  const auto destroy = c10::make_scope_exit([&] { nvrtc().call("nvrtcDestroyProgram", &program); });
  const std::string architecture = concat("--gpu-architecture=sm_", capability);
  // Contracted, `x * s - max(x * s)` is not zero at the maximum, and a masked softmax overflows.
  const std::array options{architecture.c_str(), "--std=c++17", "--fmad=false",
                           "--disable-warnings"};
  try {
    call_nvrtc("nvrtcCompileProgram", program, static_cast<int>(options.size()), options.data());
  } catch (const Error& error) {
    const std::string log = fetch("nvrtcGetProgramLog", program);
    throw Error(concat(error.what(), ": ", log.substr(0, log.find_first_of({'\n', '\0'}))));
  }
  return fetch("nvrtcGetCUBIN", program);
}

}  // namespace lowtide::cuda
