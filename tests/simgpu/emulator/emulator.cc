#include "tests/simgpu/emulator/emulator.h"

#include <dlfcn.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <deque>
#include <fstream>
#include <sstream>
#include <stdexcept>

#include "core/error.h"
#include "core/fusion/cuda_source.h"

namespace simgpu {
namespace {

using lowtide::concat;

// No power of two, so that the tops of the stacks do not compete for one set of the cache.
constexpr std::size_t kStackBytes = (32 << 10) + 320;

constexpr char kUnwritten = '\xff';

// Each library must keep its own shared memory, which has the same names in all of them.
constexpr const char* kFlags =
    "-std=c++20 -w -Og -shared -fPIC -Wl,-Bsymbolic -fno-gnu-unique -ffp-contract=off "
    "-fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error "
    "-I '" SIMGPU_INCLUDE_ROOT "'";

// swapcontext() makes a system call, so it only starts a fiber. Later switches use these.
using JumpBuffer = std::array<void*, 5>;

[[gnu::noinline]] void jump_to(JumpBuffer& target) {
  __builtin_longjmp(target.data(), 1);
}

// A compiler that saw which function this is would keep values in registers that others overwrite.
void (*volatile switch_fiber)(JumpBuffer&, JumpBuffer&) = [](JumpBuffer& from, JumpBuffer& to) {
  if (__builtin_setjmp(from.data()) == 0) jump_to(to);
};

struct Fiber {
  std::vector<char> stack = std::vector<char>(kStackBytes);
  JumpBuffer resume{};
};

struct Machine {
  ThreadState state;
  std::deque<Fiber> fibers;  // By rank. They serve every block of every launch.
  JumpBuffer scheduler{};
  alignas(16) std::array<char, kMaxSharedBytes> memory{};
  HostKernel kernel = nullptr;
  const std::int64_t* words = nullptr;
  unsigned finished = 0;  // Threads of the running block.
};

// Never destroyed: work that is still queued may run while the process exits.
Machine& machine = *new Machine;

void yield() {
  switch_fiber(machine.fibers[machine.state.rank].resume, machine.scheduler);
}

void fiber_main() {
  for (yield();; yield()) {
    machine.kernel(machine.words);
    ++machine.finished;
  }
}

void (*volatile start_fiber)(const ucontext_t&) = [](const ucontext_t& context) {
  if (__builtin_setjmp(machine.scheduler.data()) == 0) setcontext(&context);
};

void add_fiber() {
  machine.state.rank = machine.fibers.size();
  std::vector<char>& stack = machine.fibers.emplace_back().stack;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack.data(), .ss_size = stack.size()};
  makecontext(&context, fiber_main, 0);
  start_fiber(context);
}

void run_block(Extent block, bool reversed) {
  ThreadState& state = machine.state;
  const unsigned threads = block.x * block.y;
  machine.finished = 0;
  for (state.barriers_passed = 0; machine.finished == 0; ++state.barriers_passed) {
    for (unsigned turn = 0; turn < threads; ++turn) {
      state.rank = reversed ? threads - 1 - turn : turn;
      state.thread = {state.rank % block.x, state.rank / block.x};
      switch_fiber(machine.scheduler, machine.fibers[state.rank].resume);
    }
    reversed = !reversed;
  }
  if (machine.finished == threads) return;
  machine.fibers.clear();  // Some are in the middle of the kernel.
  throw std::runtime_error("only some threads of a block reached a barrier");
}

std::string translation_unit(std::span<const std::string> sources) {
  std::ostringstream text;
  text << std::ifstream(SIMGPU_INCLUDE_ROOT "/tests/simgpu/emulator/builtins.inc").rdbuf();
  const std::string name = lowtide::fusion::kCudaKernelName;
  for (std::size_t k = 0; k < sources.size(); ++k) {
    text << "namespace unit" << k << " {\n#define " << name << " kernel" << k << '\n'
         << sources[k] << "extern \"C\" void entry" << k << "(const Words* words) { " << name
         << "(*words); }\n#undef " << name << "\n}\n";
  }
  return text.str();
}

}  // namespace

std::vector<HostKernel> compile_for_host(std::span<const std::string> sources,
                                         const std::filesystem::path& cache) {
  const std::string text = translation_unit(sources);
  const std::filesystem::path path = cache / concat(std::hash<std::string>()(kFlags + text), ".so");
  if (!std::filesystem::exists(path)) {
    std::filesystem::create_directories(cache);
    // Other processes share the cache, and must not load a library that is half written.
    const std::filesystem::path output = concat(path.string(), '.', getpid());
    const std::filesystem::path input = output.string() + ".cc";
    std::ofstream(input) << text;
    const std::string command =
        concat("LD_PRELOAD= " SIMGPU_COMPILER " ", kFlags, ' ', input, " -o ", output);
    if (std::system(command.c_str()) != 0) {  // NOLINT(bugprone-command-processor)
      throw std::runtime_error(concat(input, " does not compile for the host"));
    }
    std::filesystem::remove(input);
    std::filesystem::rename(output, path);
  }
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  *static_cast<ThreadState**>(dlsym(library, "simgpu_thread")) = &machine.state;
  std::vector<HostKernel> kernels;
  kernels.reserve(sources.size());
  for (std::size_t k = 0; k < sources.size(); ++k) {
    kernels.push_back(reinterpret_cast<HostKernel>(dlsym(library, concat("entry", k).c_str())));
  }
  return kernels;
}

void emulate(HostKernel kernel, const std::int64_t* words, Extent grid, Extent block,
             unsigned shared_bytes) {
  while (machine.fibers.size() < std::size_t{block.x} * block.y) add_fiber();
  machine.kernel = kernel;
  machine.words = words;
  machine.state = {.grid = grid, .barrier = yield, .memory = machine.memory.data()};
  machine.memory.fill(kUnwritten);
  for (unsigned y = 0; y < grid.y; ++y) {
    for (unsigned x = 0; x < grid.x; ++x) {
      machine.state.block = {x, y};
      run_block(block, /*reversed=*/(x + y) % 2 == 1);
    }
  }
  if (!std::all_of(machine.memory.begin() + shared_bytes, machine.memory.end(),
                   [](char byte) { return byte == kUnwritten; })) {
    throw std::runtime_error("a block stored past its shared memory");
  }
  if (machine.state.has_failed) throw std::runtime_error("an assertion of a fused kernel failed");
}

}  // namespace simgpu
