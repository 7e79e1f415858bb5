// The one thread pool that all kernels share.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace octavo {

// Each thread starts on its own run of consecutive tasks, which keeps its memory reads sequential,
// and then takes tasks from the far end of the others' runs. A thread that the system has
// descheduled therefore holds up one task at most.
class ThreadPool {
 public:
  // Throws std::system_error if a thread cannot be started.
  explicit ThreadPool(int num_threads);
  ~ThreadPool();

  // Calls task(0) to task(count - 1), on the caller's thread too, and returns when all are done.
  // If any threw, it then rethrows the first exception, and the pool stays usable.
  template <class Task>
  void run(int count, const Task& task) {
    run(
        count, [](const void* task, int index) { (*static_cast<const Task*>(task))(index); },
        &task);
  }

 private:
  using Call = void (*)(const void* task, int index);

  struct alignas(64) Run {
    std::atomic<uint64_t> bounds{0};  // first task in the low half, end in the high half
  };

  void run(int count, Call call, const void* task);
  void work(size_t self);
  void serve(size_t self);
  uint64_t wait_for_job(uint64_t last_job);
  void stop();

  std::vector<Run> runs_;
  std::vector<std::thread> helpers_;
  Call call_ = nullptr;
  const void* task_ = nullptr;
  std::exception_ptr error_;  // the first that a task of this job threw
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<uint64_t> job_number_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// At least `bytes` of memory private to the calling thread, valid until its next call.
void* thread_scratch(size_t bytes);

}  // namespace octavo
