#include "thread_pool.h"

#include <chrono>
#include <utility>

namespace octavo {
namespace {

// How long an idle thread spins before it sleeps: enough for the Python between kernels or steps.
constexpr auto kSpinTime = std::chrono::milliseconds(1);

// One iteration of a busy wait. It sometimes yields the core, for the scheduler process.
void spin_wait(unsigned spins) {
  if (spins % 64 == 63) std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Takes the first or the last task of a range. Returns -1 if the range is empty.
int claim_task(std::atomic<uint64_t>& bounds, bool from_front) {
  uint64_t current = bounds.load();
  for (;;) {
    const uint32_t first = current;
    const uint32_t end = current >> 32;
    if (first >= end) return -1;
    const uint64_t remaining = from_front ? current + 1 : current - (uint64_t{1} << 32);
    if (bounds.compare_exchange_weak(current, remaining)) return from_front ? first : end - 1;
  }
}

// Makes the C library allocate this thread's thread-local variables now: ours, and those that a
// throw needs. Otherwise the library allocates them on first use, and aborts if there is no memory.
void allocate_thread_locals() {
  thread_scratch(Scratch::inputs, 0);
  [[maybe_unused]] volatile int count = std::uncaught_exceptions();
}

}  // namespace

ThreadPool::ThreadPool(int num_threads) : ranges_(num_threads) {
  allocate_thread_locals();
  try {
    for (int thread_index = 1; thread_index < num_threads; ++thread_index) {
      threads_.emplace_back([=] { thread_main(thread_index); });
    }
  } catch (...) {
    stop();  // destroying a thread that has not been joined ends the process
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    ++job_number_;
  }
  wake_.notify_all();
  for (auto& thread : threads_) thread.join();
}

bool ThreadPool::starts_range(int index, int count) const {
  const uint64_t range = (index * size() + count - 1) / count;  // the first at or after `index`
  return count * range / size() == uint64_t(index);
}

void ThreadPool::run(int count, TaskFunction function, const void* task) {
  if (count <= 1 || threads_.empty()) {
    for (int index = 0; index < count; ++index) function(task, index);
    return;
  }
  function_ = function;
  task_ = task;
  unfinished_ = count;
  const uint64_t num_ranges = ranges_.size();
  for (uint64_t i = 0; i < num_ranges; ++i) {
    ranges_[i].bounds = (count * i / num_ranges) | (count * (i + 1) / num_ranges) << 32;
  }
  ++job_number_;
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  run_tasks(0);
  for (unsigned spins = 0; unfinished_ > 0; ++spins) spin_wait(spins);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

// Runs this thread's own tasks, and then steals from the others until none are left.
void ThreadPool::run_tasks(size_t thread_index) {
  int finished = 0;
  for (size_t i = 0; i < ranges_.size(); ++i) {
    auto& bounds = ranges_[(thread_index + i) % ranges_.size()].bounds;
    // The job is read only after a claim, and cannot change until that task is counted as done.
    for (int index; (index = claim_task(bounds, i == 0)) >= 0; ++finished) {
      try {
        function_(task_, index);
      } catch (...) {
        std::lock_guard lock(mutex_);
        if (!error_) error_ = std::current_exception();
      }
    }
  }
  if (finished) unfinished_ -= finished;
}

void ThreadPool::thread_main(size_t thread_index) {
  uint64_t job = wait_for_job(0);
  // Only after the first job arrives, because a failing constructor may have left no memory.
  if (!stopping_) allocate_thread_locals();
  for (; !stopping_; job = wait_for_job(job)) run_tasks(thread_index);
}

// Spins and then sleeps until there is a job after `last_job`. Returns its number.
uint64_t ThreadPool::wait_for_job(uint64_t last_job) {
  const auto has_job = [&] { return job_number_ != last_job; };
  const auto spin_deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (unsigned spins = 0; !has_job(); ++spins) {
    spin_wait(spins);
    if (spins % 64 == 0 && std::chrono::steady_clock::now() > spin_deadline) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, has_job);
      --sleepers_;
    }
  }
  return job_number_;
}

void* thread_scratch(Scratch buffer, size_t bytes) {
  struct alignas(64) CacheLine {
    char bytes[64];
  };
  thread_local std::vector<CacheLine> buffers[size_t(Scratch::count)];
  auto& lines = buffers[size_t(buffer)];
  if (lines.size() * sizeof(CacheLine) < bytes) lines.resize(bytes / sizeof(CacheLine) + 1);
  return lines.data();
}

}  // namespace octavo
