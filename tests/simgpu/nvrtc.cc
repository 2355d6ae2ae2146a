// Stands in for NVRTC. A program's "cubin" is its source, which the device compiles for the host.
#include <dlfcn.h>
#include <nvrtc.h>

#include <string>
#include <vector>

#include "tests/simgpu/device/device.h"

// NOLINTBEGIN(readability-identifier-naming): NVIDIA chose these names.
struct _nvrtcProgram {
  std::string source, log;
};

namespace {

#define REAL(function) reinterpret_cast<decltype(&(function))>(dlsym(real_library(), #function))

void* real_library() {
  static void* const library = dlopen(SIMGPU_REAL_NVRTC, RTLD_NOW | RTLD_DEEPBIND);
  return library;
}

nvrtcResult compile_for_the_gpu(nvrtcProgram program, int count, const char* const* options) {
  nvrtcProgram real = nullptr;
  REAL(nvrtcCreateProgram)(&real, program->source.c_str(), "kernel.cu", 0, nullptr, nullptr);
  std::vector<const char*> all(options, options + count);
  all.push_back("--no-cache");  // Its cache is in a private part of the real driver.
  const nvrtcResult status = REAL(nvrtcCompileProgram)(real, count + 1, all.data());
  std::size_t size = 0;
  REAL(nvrtcGetProgramLogSize)(real, &size);
  program->log.resize(size);
  REAL(nvrtcGetProgramLog)(real, program->log.data());
  REAL(nvrtcDestroyProgram)(&real);
  return status;
}

nvrtcResult give_size(const std::string& text, std::size_t* size) {
  *size = text.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult give(const std::string& text, char* buffer) {
  buffer[text.copy(buffer, text.size())] = '\0';
  return NVRTC_SUCCESS;
}

}  // namespace

extern "C" {

// No real release has this number, so caches keep the simulator's "cubins" apart.
nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 99;
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult status) {
  return REAL(nvrtcGetErrorString)(status);
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int,
                               const char* const*, const char* const*) {
  *program = new _nvrtcProgram{source};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  const bool is_checked =
      simgpu::settings().checks_with_nvrtc && simgpu::HostOnly::active() == nullptr;
  return is_checked ? compile_for_the_gpu(program, count, options) : NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, std::size_t* size) {
  return give_size(program->source, size);
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* buffer) {
  return give(program->source, buffer);
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, std::size_t* size) {
  return give_size(program->source, size);
}

nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* buffer) {
  return give(program->source, buffer);
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, std::size_t* size) {
  return give_size(program->log, size);
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* buffer) {
  return give(program->log, buffer);
}

nvrtcResult nvrtcAddNameExpression(nvrtcProgram, const char*) {
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetLoweredName(nvrtcProgram, const char* name, const char** lowered) {
  *lowered = name;
  return NVRTC_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
