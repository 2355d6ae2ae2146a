#pragma once

#include <dlfcn.h>

#include <string>
#include <vector>

#include "core/error.h"

namespace lowtide {

// A C library that is opened at run time, and never closed.
class SharedLibrary {
 public:
  // Takes the first of `paths` that the process has loaded already, else the first that loads.
  explicit SharedLibrary(const std::vector<std::string>& paths) {
    for (const int flags : {RTLD_LAZY | RTLD_NOLOAD, RTLD_LAZY}) {
      for (const std::string& path : paths) {
        handle_ = dlopen(path.c_str(), flags);
        if (handle_ != nullptr) return;
      }
    }
    throw Error(concat("cannot load ", paths.front()));
  }

  // The arguments must have exactly the types of the function's parameters.
  template <typename Result = int, typename... Arguments>
  Result call(const char* name, Arguments... arguments) const {
    return function<Result, Arguments...>(name)(arguments...);
  }

  template <typename Result, typename... Arguments>
  auto function(const char* name) const {
    void* found = dlsym(handle_, name);
    if (found == nullptr) throw Error(concat("there is no function ", name));
    return reinterpret_cast<Result (*)(Arguments...)>(found);
  }

 private:
  void* handle_ = nullptr;
};

}  // namespace lowtide
