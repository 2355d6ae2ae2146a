#pragma once

#include <ATen/core/ivalue.h>

#include <vector>

#include "core/error.h"

namespace lowtide {

// The program that embeds the runtime. It runs the PythonOps, so the runtime needs no Python.
class Host {
 public:
  Host() = default;
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  virtual ~Host() = default;

  // The host's own state that the op reads, as it is now.
  virtual c10::IValue remember(int handle) = 0;
  // Takes what remember() gave before the op's first run if this is a repeat, and else None; then
  // the operands. Returns the context, as a capsule, and then the results.
  virtual std::vector<c10::IValue> forward(int handle, std::vector<c10::IValue> arguments) = 0;
  // Takes the context, the saved values and the gradients. Returns one gradient or None per result.
  virtual std::vector<c10::IValue> backward(int handle, std::vector<c10::IValue> arguments) = 0;
  // Called now and then during long work. Throws to abandon it, as for Ctrl-C.
  virtual void poll() = 0;
  // Throws `error` in a form that keeps its type on the way through autograd's engine.
  [[noreturn]] virtual void raise(const Error& error) = 0;
};

}  // namespace lowtide
