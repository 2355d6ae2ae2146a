#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <future>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "orttraining/offload/copy_engine.h"

namespace lowtide {
namespace {

constexpr int kNan = 0xff;  // In every floating-point type.

class ThreadCopy final : public CopyEngine::Copy {
 public:
  ThreadCopy(c10::Storage storage, std::future<void> ended)
      : storage_(std::move(storage)), ended_(std::move(ended)) {}
  ~ThreadCopy() override { ended_.wait(); }

 private:
  c10::Storage storage_;
  std::future<void> ended_;
};

class ThreadEngine final : public CopyEngine {
 public:
  explicit ThreadEngine(const ThreadEngineOptions& options)
      : options_(options), dice_(options.seed), worker_([this] { work(); }) {}

  ~ThreadEngine() override {
    enqueue({});
    worker_.join();
  }

  // Not from PyTorch's allocator, which stands for the device's.
  void* allocate(Bytes bytes) override {
    void* data = bytes <= options_.pinnable ? std::malloc(bytes) : nullptr;
    if (data == nullptr) throw AllocationError(concat("pinning ", bytes, " bytes failed"));
    return std::memset(data, kNan, bytes);
  }

  void release(void* data) noexcept override {
    synchronize();
    std::free(data);
  }

  // Like a device, the thread knows addresses only, and keeps nothing alive.
  std::unique_ptr<Copy> start(Direction direction, c10::Storage storage, void* host) override {
    void* device = storage.mutable_data();
    const std::size_t bytes = storage.nbytes();
    if (direction == Direction::kFetch) std::memset(device, kNan, bytes);
    Job job([=, this, owner = storage.getWeakStorageImpl()] {
      if (direction == Direction::kStore) std::memset(host, kNan, bytes);
      std::this_thread::sleep_for(std::chrono::duration<double>(
          std::uniform_real_distribution<double>(0, options_.max_delay)(dice_)));
      if (owner.expired()) return;
      const bool stores = direction == Direction::kStore;
      std::memcpy(stores ? host : device, stores ? device : host, bytes);
    });
    std::future<void> ended = job.get_future();
    enqueue(std::move(job));
    return std::make_unique<ThreadCopy>(std::move(storage), std::move(ended));
  }

  void synchronize() override {
    Job job([] {});
    const std::future<void> ended = job.get_future();
    enqueue(std::move(job));
    ended.wait();
  }

  [[nodiscard]] Bytes least_bytes() const override { return options_.least_bytes; }

 private:
  using Job = std::packaged_task<void()>;  // An empty one ends the thread.

  void enqueue(Job job) {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
    arrived_.notify_one();
  }

  Job next_job() {
    std::unique_lock lock(mutex_);
    arrived_.wait(lock, [&] { return !jobs_.empty(); });
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    return job;
  }

  void work() {
    for (Job job = next_job(); job.valid(); job = next_job()) job();
  }

  ThreadEngineOptions options_;
  std::mt19937 dice_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<Job> jobs_;
  std::thread worker_;  // Last, since it uses the rest.
};

}  // namespace

std::shared_ptr<CopyEngine> make_thread_engine(const ThreadEngineOptions& options) {
  return std::make_shared<ThreadEngine>(options);
}

}  // namespace lowtide
