// Prints the most FLOP a second, and bytes read a second, that all of this machine's cores reach.
// The arithmetic is the fastest that the compiler's flags allow: AMX, bfloat16 pairs, or float32.
// Then come the most operations a second on 8-bit and on 16-bit integers; 0 but on x86-64.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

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

constexpr size_t kBytesEach = 512 << 20;
volatile float sink = 0.5f;

#if defined(__AMX_BF16__)
constexpr size_t kRounds = 3'000'000, kFlopsInRound = 4 * 2 * 16 * 16 * 32;

void multiply() {
  syscall(SYS_arch_prctl, 0x1023, 18);  // asks Linux for the tile registers
  alignas(64) char config[64] = {1};
  for (int tile = 0; tile < 8; ++tile) {
    config[16 + 2 * tile] = 64;  // bytes in a row
    config[48 + tile] = 16;      // rows
  }
  unsigned short factors[512];  // not zeros, which take less power and so can run faster
  for (unsigned i = 0; i < 512; ++i) factors[i] = 0x3c00 | (i * 40503 & 0x81ff);
  asm volatile("ldtilecfg %0" : : "m"(config), "m"(factors));
  _tile_loadd(4, factors, 64);
  _tile_loadd(5, factors, 64);
  for (size_t round = 0; round < kRounds; ++round) {
    _tile_dpbf16ps(0, 4, 5);
    _tile_dpbf16ps(1, 4, 5);
    _tile_dpbf16ps(2, 4, 5);
    _tile_dpbf16ps(3, 4, 5);
  }
}
#else
constexpr size_t kRounds = 30'000'000, kChains = kBytes == 64 ? 16 : 12;
#if defined(__AVX512BF16__)
constexpr size_t kFlopsInRound = kChains * kBytes;
Vec multiply_add(Vec a, Vec sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)a); }
#else
constexpr size_t kFlopsInRound = kChains * kBytes / 2;
Vec multiply_add(Vec a, Vec sum) { return sum * a + a; }
#endif

void multiply() {
  const Vec factor = sink + Vec{};
  Vec sums[kChains];
  for (size_t i = 0; i < kChains; ++i) sums[i] = factor + float(i);
  for (size_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 16
    for (Vec& sum : sums) sum = multiply_add(factor, sum);
  }
  Vec total{};
  for (Vec sum : sums) total += sum;
  sink = total[0] > 0 ? 0.5f : 0.25f;
}
#endif

constexpr size_t kIntegerRounds = 30'000'000, kIntegerChains = 12;

// Without VNNI a dot product takes two instructions, and sums of 8-bit products have only 16 bits.
template <int Bits>
void multiply_integers() {
#if defined(__AVX2__)
  Vec factor = sink + Vec{}, sums[kIntegerChains] = {};
  for (size_t round = 0; round < kIntegerRounds; ++round) {
#pragma GCC unroll 16
    for (Vec& sum : sums) {
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#if defined(__AVXVNNI__)
#define ENCODING "%{vex%} "
#else
#define ENCODING ""
#endif
      if (Bits == 8) asm volatile(ENCODING "vpdpbusd %1, %1, %0" : "+x"(sum) : "x"(factor));
      if (Bits == 16) asm volatile(ENCODING "vpdpwssd %1, %1, %0" : "+x"(sum) : "x"(factor));
#else
      Vec product;
      if (Bits == 8) asm volatile("vpmaddubsw %1, %1, %0" : "=x"(product) : "x"(factor));
      if (Bits == 16) asm volatile("vpmaddwd %1, %1, %0" : "=x"(product) : "x"(factor));
      asm volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(product));
#endif
    }
  }
#endif
}

// Some processors read faster from several places at once, or with prefetches into L2 (Locality 2).
template <size_t Streams, int Locality>
void read(const Vec* from) {
  constexpr size_t kLength = kBytesEach / kBytes / Streams - 72;  // out of step in the cache
  Vec sums[Streams][2] = {};
  for (size_t i = 0; i < kLength; i += 2) {
#pragma GCC unroll 8
    for (size_t s = 0; s < Streams; ++s) {
      __builtin_prefetch(from + s * kLength + i + 2048 / kBytes, 0, Locality);
      if (kBytes == 64) __builtin_prefetch(from + s * kLength + i + 33, 0, Locality);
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
  double reading = 1e9;
  for (auto reader : {read<1, 3>, read<2, 3>, read<4, 3>, read<1, 2>, read<2, 2>, read<4, 2>}) {
    const auto read_part = [&](size_t i) { reader(memory + i * kBytesEach / kBytes); };
    reading = std::min(reading, least_seconds(threads, read_part));
  }
  const double multiplying = least_seconds(threads, [](size_t) { multiply(); });
  std::printf("%g %g", threads * kRounds * kFlopsInRound / multiplying, size / reading);
  for (auto [bits, work] : {std::pair{8, multiply_integers<8>}, {16, multiply_integers<16>}}) {
    const double operations = threads * kIntegerRounds * kIntegerChains * 2 * kBytes * 8 / bits;
    std::printf(" %g", kBytes > 16 ? operations / least_seconds(threads, [work = work](size_t) { work(); }) : 0);
  }
}
