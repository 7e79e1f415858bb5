#include "thread_pool.h"

#include <chrono>
#include <utility>

namespace octavo {
namespace {

// Long enough to bridge the Python between two kernels or two steps; an idle worker then sleeps.
constexpr auto kSpinTime = std::chrono::milliseconds(1);

// Waits a moment, and now and then lets the scheduler process have the core.
void relax(unsigned spins) {
  if (spins % 64 == 63) std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Takes the first or the last task of a run. Gives -1 if it is empty.
int claim(std::atomic<uint64_t>& bounds, bool from_front) {
  uint64_t seen = bounds.load();
  for (;;) {
    const uint32_t first = seen, end = seen >> 32;
    if (first >= end) return -1;
    const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t{1} << 32);
    if (bounds.compare_exchange_weak(seen, rest)) return from_front ? first : end - 1;
  }
}

// Makes the C library allocate this thread's thread-local variables now: ours, and those that a
// throw needs. It otherwise does so on their first use, and aborts if there is no memory then.
void allocate_thread_locals() {
  thread_scratch(0);
  [[maybe_unused]] volatile int count = std::uncaught_exceptions();
}

}  // namespace

ThreadPool::ThreadPool(int num_threads) : runs_(num_threads) {
  allocate_thread_locals();
  try {
    for (int self = 1; self < num_threads; ++self) helpers_.emplace_back([=] { serve(self); });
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
  for (auto& helper : helpers_) helper.join();
}

void ThreadPool::run(int count, Call call, const void* task) {
  if (count <= 1 || helpers_.empty()) {
    for (int index = 0; index < count; ++index) call(task, index);
    return;
  }
  call_ = call;
  task_ = task;
  unfinished_ = count;
  const uint64_t threads = runs_.size();
  for (uint64_t i = 0; i < threads; ++i) {
    runs_[i].bounds = (count * i / threads) | (count * (i + 1) / threads) << 32;
  }
  ++job_number_;
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(0);
  for (unsigned spins = 0; unfinished_ > 0; ++spins) relax(spins);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::work(size_t self) {
  int finished = 0;
  for (size_t i = 0; i < runs_.size(); ++i) {
    auto& bounds = runs_[(self + i) % runs_.size()].bounds;
    // The job is read only after a claim, and cannot change until that task is counted as done.
    for (int index; (index = claim(bounds, i == 0)) >= 0; ++finished) {
      try {
        call_(task_, index);
      } catch (...) {
        std::lock_guard lock(mutex_);
        if (!error_) error_ = std::current_exception();
      }
    }
  }
  if (finished) unfinished_ -= finished;
}

void ThreadPool::serve(size_t self) {
  uint64_t job = wait_for_job(0);
  // Not before the first job: the constructor may be using up the last of the memory on stacks.
  if (!stopping_) allocate_thread_locals();
  for (; !stopping_; job = wait_for_job(job)) work(self);
}

uint64_t ThreadPool::wait_for_job(uint64_t last_job) {
  const auto has_job = [&] { return job_number_ != last_job; };
  const auto bedtime = std::chrono::steady_clock::now() + kSpinTime;
  for (unsigned spins = 0; !has_job(); ++spins) {
    relax(spins);
    if (spins % 64 == 0 && std::chrono::steady_clock::now() > bedtime) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, has_job);
      --sleepers_;
    }
  }
  return job_number_;
}

void* thread_scratch(size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * sizeof(Line) < bytes) lines.resize(bytes / sizeof(Line) + 1);
  return lines.data();
}

}  // namespace octavo
