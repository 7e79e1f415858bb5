// Prints the most FLOP a second, and bytes read a second, that all of this machine's cores reach.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr size_t kBytes = 64;
#elif defined(__AVX__)
constexpr size_t kBytes = 32;
#else
constexpr size_t kBytes = 16;
#endif
using Vec = float __attribute__((vector_size(kBytes)));

constexpr size_t kRounds = 50'000'000, kChains = 12, kBytesEach = 512 << 20;
volatile float sink = 0.5f;

void multiply() {
  const Vec factor = sink + Vec{};
  Vec sums[kChains];
  for (size_t i = 0; i < kChains; ++i) sums[i] = factor + float(i);
  for (size_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (Vec& sum : sums) sum = sum * factor + factor;
  }
  Vec total{};
  for (Vec sum : sums) total += sum;
  sink = total[0] > 0 ? 0.5f : 0.25f;
}

// Some processors read faster from several places at once.
template <size_t Streams>
void read(const Vec* from) {
  constexpr size_t kLength = kBytesEach / kBytes / Streams - 72;  // out of step in the cache
  Vec sums[Streams][2] = {};
  for (size_t i = 0; i < kLength; i += 2) {
#pragma GCC unroll 8
    for (size_t s = 0; s < Streams; ++s) {
      __builtin_prefetch(from + s * kLength + i + 2048 / kBytes);
      sums[s][0] += from[s * kLength + i];
      sums[s][1] += from[s * kLength + i + 1];
    }
  }
  for (auto& sum : sums) sink = sink + (sum[0] + sum[1])[0];
}

template <class Work>
double least_seconds(size_t threads, const Work& work) {
  double least = 1e9;
  for (int repeat = 0; repeat < 5; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> running;
    for (size_t i = 0; i < threads; ++i) running.emplace_back(work, i);
    for (auto& thread : running) thread.join();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    least = std::min(least, taken.count());
  }
  return least;
}

int main(int, char** arguments) {
  const size_t threads = std::atoi(arguments[1]), size = threads * kBytesEach;
  Vec* memory = static_cast<Vec*>(std::aligned_alloc(2 << 20, size));
  madvise(memory, size, MADV_HUGEPAGE);
  std::memset(memory, 0, size);
  asm volatile("" : : "r"(memory) : "memory");  // or the zeros might never be written
  const auto part = [&](size_t i) { return memory + i * kBytesEach / kBytes; };
  const double reading = std::min({least_seconds(threads, [&](size_t i) { read<1>(part(i)); }),
                                   least_seconds(threads, [&](size_t i) { read<2>(part(i)); }),
                                   least_seconds(threads, [&](size_t i) { read<4>(part(i)); })});
  const double multiplying = least_seconds(threads, [](size_t) { multiply(); });
  std::printf("%g %g\n", threads * kRounds * kChains * kBytes / 2 / multiplying, size / reading);
}
