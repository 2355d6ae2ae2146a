#pragma once

#include <sstream>
#include <string>
#include <vector>

#include "core/fusion/cuda_source.h"

namespace lowtide::fusion {

const char* cuda_type(Type type);

// The body of a kernel and its words, as they grow. The position along axis 2 is the variable `i2`,
// and instruction 5 is `v5`: an array over the lanes `j` if it varies by column.
class CudaText {
 public:
  explicit CudaText(const LoopProgram& program) : program_(program) {}

  template <typename... Parts>
  void line(const Parts&... parts) {
    ((body_ << "  ") << ... << parts) << '\n';
  }

  // These give expressions.
  std::string word(CudaLaunch::Word value);
  std::string integer(Size value);
  // Of the thread's first lane.
  std::string address(const Loop& loop, const Access& access);
  // Of an instruction that is no reduction, in the lane `lane`. If that is empty, the thread has
  // one column, and no value is an array.
  std::string expression(const Loop& loop, int i, const std::string& lane);

  // Declares the position along each of the axes from `first` to before `end`.
  void split(const Loop& loop, const std::string& flat, std::int64_t first, std::int64_t end);

  // Fills in the launch's source and words. `constants` declares what the prelude uses.
  void finish(const std::string& constants, CudaLaunch& launch) &&;

 private:
  std::string position(const Loop& loop, const Access& access);
  std::string constant(const Real& number);

  const LoopProgram& program_;
  std::ostringstream body_;
  std::vector<CudaLaunch::Word> words_;
  Size reach_ = 0;  // The highest position that the kernel computes.
};

}  // namespace lowtide::fusion
