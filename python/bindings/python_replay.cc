#include "python/bindings/python_replay.h"

#include <pybind11/stl.h>

#include <utility>

#include "python/bindings/values.h"

namespace py = pybind11;

namespace lowtide {
namespace {

class PythonPass final : public EagerReplay::Pass {
 public:
  explicit PythonPass(py::object pass) : pass_(std::move(pass)) {}

  void deliver(int output, const at::Tensor& tangent) override {
    if (!tangent.defined()) return;
    const py::gil_scoped_acquire gil;
    pass_.get().attr("deliver")(output, to_python(tangent));
  }
  at::Tensor take(bool is_output, int index) override {
    const py::gil_scoped_acquire gil;
    const c10::IValue gradient = from_python(pass_.get().attr("take")(is_output, index));
    return gradient.isTensor() ? gradient.toTensor() : at::Tensor();
  }
  std::vector<at::Tensor> outputs() override {
    const py::gil_scoped_acquire gil;
    std::vector<at::Tensor> tensors;
    for (const py::handle output : pass_.get().attr("outputs")) {
      const c10::IValue value = from_python(output);
      tensors.push_back(value.isTensor() ? value.toTensor() : at::Tensor());
    }
    return tensors;
  }

 private:
  Held pass_;
};

class PythonReplay final : public EagerReplay {
 public:
  explicit PythonReplay(py::object replay) : replay_(std::move(replay)) {}

  void before_updates(Bytes spare) override {
    const py::gil_scoped_acquire gil;
    replay_.get().attr("before_updates")(spare);
  }
  void restore() override {
    const py::gil_scoped_acquire gil;
    replay_.get().attr("restore")();
  }
  std::unique_ptr<Pass> start(const std::vector<int>& inputs,
                              const std::vector<int>& outputs) override {
    const py::gil_scoped_acquire gil;
    return std::make_unique<PythonPass>(replay_.get().attr("start")(inputs, outputs));
  }

 private:
  Held replay_;
};

}  // namespace

std::shared_ptr<EagerReplay> make_replay(py::object replay) {
  return replay.is_none() ? nullptr : std::make_shared<PythonReplay>(std::move(replay));
}

}  // namespace lowtide
