#include "tests/simgpu/device/stream.h"

#include <algorithm>
#include <array>
#include <map>
#include <random>
#include <utility>

namespace simgpu {
namespace {

// The host's clock moves only by these, and by waiting. Python and dispatch take no modelled time.
constexpr double kLaunchSeconds = 4e-6, kWakeUpSeconds = 5e-6;
constexpr std::size_t kMaxPending = 1024;

struct Timeline {
  std::map<cudaStream_t, Stream> streams;
  double host_time = 0;
  std::array<double, 2> link_idle_from{};  // By direction.
  std::minstd_rand coin;
  bool has_new_work = false;  // Since the host last waited.
  std::string fault;          // Of the first kernel that failed since the host last waited.
};

Timeline& timeline() {
  static auto* const state = new Timeline;  // PyTorch synchronizes as the process exits.
  return *state;
}

}  // namespace

Stream& Stream::of(cudaStream_t handle) {
  return timeline().streams[handle == cudaStreamLegacy ? nullptr : handle];
}

void Stream::run_all() {
  for (auto& [handle, stream] : timeline().streams) reach(stream.record());
}

cudaError_t Stream::synchronize_all() {
  run_all();
  Event last = of(nullptr).record();
  for (const auto& [handle, stream] : timeline().streams) {
    last.time = std::max(last.time, stream.idle_from_);
  }
  return synchronize(last);
}

void Stream::launch(Work work) {
  if (capture) return capture->nodes.push_back(std::move(work));
  count(&Counts::launches);
  timeline().has_new_work = true;
  timeline().host_time += kLaunchSeconds;
  idle_from_ = std::max(idle_from_, timeline().host_time) + work.seconds;
  push(std::move(work.run));
  if (this != &of(nullptr) && timeline().coin() % 2 == 0) reach(record());
}

void Stream::transfer(Work copy, bool to_device) {
  double& link = timeline().link_idle_from[static_cast<std::size_t>(to_device)];
  if (!capture) idle_from_ = std::max(idle_from_, link);
  launch(std::move(copy));
  if (!capture) link = idle_from_;
}

void Stream::wait_for(const Event& event) {
  if (event.stream == nullptr || event.stream == this || capture) return;
  idle_from_ = std::max(idle_from_, event.time);
  push([event] { reach(event); });
}

Event Stream::record() {
  return {this, finished_ + pending_.size(), std::max(idle_from_, timeline().host_time)};
}

cudaError_t Stream::synchronize() {
  if (!capture) return synchronize(record());
  capture->is_valid = false;
  return fail(cudaErrorStreamCaptureUnsupported,
              "operation not permitted when stream is capturing");
}

cudaError_t Stream::synchronize(const Event& event) {
  reach(event);
  Timeline& state = timeline();
  // A copy to pageable memory waits, and PyTorch then waits again for the same work.
  if (HostOnly::active() == nullptr && std::exchange(state.has_new_work, false)) {
    count(&Counts::waits);
  }
  state.host_time = std::max(state.host_time, event.time) + kWakeUpSeconds;
  return state.fault.empty() ? cudaSuccess : fail(cudaErrorAssert, std::exchange(state.fault, {}));
}

void Stream::reach(const Event& event) {
  for (Stream* stream = event.stream; stream != nullptr && stream->finished_ < event.position;) {
    const std::function<void()> run = std::move(stream->pending_.front());
    stream->pending_.pop_front();
    ++stream->finished_;
    try {
      if (run) run();
    } catch (const std::exception& error) {
      const std::string_view text = error.what();
      if (timeline().fault.empty()) timeline().fault = text.substr(0, text.find('\n'));
    }
  }
}

void Stream::push(std::function<void()> run) {
  pending_.push_back(std::move(run));
  if (pending_.size() > kMaxPending) reach({this, finished_ + 1});
}

}  // namespace simgpu
