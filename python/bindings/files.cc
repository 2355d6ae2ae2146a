#include <pybind11/stl/filesystem.h>

#include <cerrno>
#include <utility>

#include "core/io/files.h"
#include "core/io/text_encoding.h"
#include "python/bindings/bindings.h"

namespace py = pybind11;

namespace lowtide {

void with_os_errors(const std::string& path, const std::function<void()>& work) {
  try {
    work();
  } catch (const FileError& error) {
    if (error.code() == 0) throw;
    errno = error.code();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, path.c_str());
    throw py::error_already_set();
  }
}

void bind_files(py::module_& module) {
  module.def("decode_text", [](std::string_view bytes) {
    DecodedText decoded = decode_text(bytes);
    if (!decoded.valid) throw py::value_error(concat("it is not ", decoded.encoding, " text"));
    return std::move(decoded.text);
  });
  module.def("write_atomically", [](const std::filesystem::path& path, std::string_view text) {
    with_os_errors(path, [&] {
      const py::gil_scoped_release unlocked;
      AtomicFile file(path);
      file.write(text);
      file.sync();
      file.commit();
    });
  });
}

}  // namespace lowtide
