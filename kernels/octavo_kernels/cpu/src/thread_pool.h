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

// A work-stealing pool that runs one job, a parallel for loop, at a time. Each thread starts on its
// own range of consecutive tasks, which keeps its memory reads sequential, and then steals from the
// end of the other ranges. So a thread that is descheduled delays one task at most.
class ThreadPool {
 public:
  // Throws std::system_error if a thread cannot be started.
  explicit ThreadPool(int num_threads);
  ~ThreadPool();

  size_t size() const { return ranges_.size(); }

  // Whether task `index` of `count` is the first of some thread's range. Nothing has prefetched for
  // such a task, and the task before it runs on another core. True for `index == count` too.
  bool starts_range(int index, int count) const;

  // Calls task(0) to task(count - 1), on the caller's thread too, and returns when all are done. If
  // any task threw, the first exception is then rethrown, and the pool stays usable. A pool of one
  // thread just loops, so several threads may use such a pool at once.
  template <class Task>
  void run(int count, const Task& task) {
    run(
        count, [](const void* task, int index) { (*static_cast<const Task*>(task))(index); },
        &task);
  }

 private:
  using TaskFunction = void (*)(const void* task, int index);

  // One thread's unclaimed tasks, packed so that one compare-and-swap claims a task.
  struct alignas(64) TaskRange {
    std::atomic<uint64_t> bounds{0};  // first task in the low half, end in the high half
  };

  void run(int count, TaskFunction function, const void* task);
  void run_tasks(size_t thread_index);
  void thread_main(size_t thread_index);
  uint64_t wait_for_job(uint64_t last_job);
  void stop();

  std::vector<TaskRange> ranges_;
  std::vector<std::thread> threads_;
  TaskFunction function_ = nullptr;
  const void* task_ = nullptr;
  std::exception_ptr error_;                         // the first that a task of this job threw
  alignas(64) std::atomic<int> unfinished_{0};       // tasks of the current job
  alignas(64) std::atomic<uint64_t> job_number_{0};  // rises to wake the threads
  std::atomic<int> sleepers_{0};                     // threads that wait on wake_
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// The buffers that each thread has for its own use. Nothing may write to `zeros`.
enum class Scratch {
  inputs,
  outputs,
  row,
  keys,
  values,
  zeros,
  addends,
  expert_rows,
  expert_hidden,
  expert_gates,
  count
};

// Returns at least `bytes` of thread-local memory, valid until the thread next asks for that
// buffer. Bytes that have never been written are zero.
void* thread_scratch(Scratch buffer, size_t bytes);

}  // namespace octavo
