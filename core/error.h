#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace lowtide {

// The base of every error that Lowtide raises itself.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A graph or schedule that is malformed, or that the runtime cannot run.
class GraphError : public Error {
 public:
  using Error::Error;
};

// The data took a branch that this graph does not hold. Nothing has changed when it is thrown.
class BranchMiss : public Error {
 public:
  using Error::Error;
};

// Joins anything printable into one string.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

}  // namespace lowtide
