// What this machine can do at most: limits BYTES prints bytes read a second, then float32 and bfloat16 flop/s.
// Each is the best of several short passes on all of OpenMP's threads. The last is 0 with no bfloat16 dot product.
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int kVectorBytes = 64, kChains = 24;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32, kChains = 12;
#else
constexpr int kVectorBytes = 16, kChains = 24;
#endif
using Floats = float __attribute__((vector_size(kVectorBytes)));
using Words = uint64_t __attribute__((vector_size(kVectorBytes)));

constexpr size_t kHugePage = 2 << 20;
constexpr int kPasses = 5;
volatile float sink;

template <typename Work>
double least_seconds(Work work) {
  double least = 1e9;
  for (int pass = 0; pass < kPasses; pass++) {
    const double start = omp_get_wtime();
#pragma omp parallel
    work();
    least = std::min(least, omp_get_wtime() - start);
  }
  return least;
}

// One core may need several streams, or a prefetch, to keep enough reads in flight.
template <int Streams, int PrefetchBytes>
double read_rate(const char* data, size_t bytes) {
  return bytes / least_seconds([&] {
    Words seen = {};
#pragma omp for schedule(dynamic)
    for (size_t page = 0; page < bytes; page += kHugePage)
      for (size_t at = page; at < page + kHugePage / Streams; at += 64)
        for (int stream = 0; stream < Streams; stream++) {
          const char* line = data + at + stream * (kHugePage / Streams);
          if (PrefetchBytes) __builtin_prefetch(line + PrefetchBytes);
          for (int part = 0; part < 64; part += kVectorBytes) seen ^= *reinterpret_cast<const Words*>(line + part);
        }
    sink = seen[0] + seen[1];
  });
}

// Enough independent chains to hide the instruction's latency.
template <typename Step>
double flop_rate(int flops_per_lane, Step step) {
  constexpr int kSteps = 2'000'000;
  const double flops = 1.0 * kSteps * kChains * (kVectorBytes / 4) * flops_per_lane * omp_get_max_threads();
  return flops / least_seconds([&] {
    const Floats factor = Floats{} + 0.5f + 0 * sink;
    Floats sums[kChains];
    for (int chain = 0; chain < kChains; chain++) sums[chain] = factor + static_cast<float>(chain);
    for (int count = 0; count < kSteps; count++) {
#pragma GCC unroll 24
      for (int chain = 0; chain < kChains; chain++) sums[chain] = step(sums[chain], factor);
    }
    for (int chain = 1; chain < kChains; chain++) sums[0] += sums[chain];
    float total = 0;
    for (int lane = 0; lane < kVectorBytes / 4; lane++) total += sums[0][lane];
    sink = total;
  });
}

int main(int count, char** arguments) {
  if (count != 2) return 2;
  const size_t bytes = (std::strtoull(arguments[1], nullptr, 10) / kHugePage + 1) * kHugePage;
  char* data = static_cast<char*>(std::aligned_alloc(kHugePage, bytes));
  if (!data) return 1;
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
#pragma omp parallel for
  for (size_t page = 0; page < bytes; page += kHugePage) std::memset(data + page, 1, kHugePage);

  const double memory = std::max({read_rate<1, 0>(data, bytes), read_rate<1, 4096>(data, bytes),
                                  read_rate<2, 2048>(data, bytes), read_rate<4, 1024>(data, bytes)});
  const double float32 = flop_rate(2, [](Floats sum, Floats factor) { return sum * factor + factor; });
  double bfloat16 = 0;
#ifdef __AVX512BF16__
  bfloat16 = flop_rate(4, [](Floats sum, Floats pairs) -> Floats {
    return _mm512_dpbf16_ps(sum, (__m512bh)pairs, (__m512bh)pairs);
  });
#endif
  std::printf("%g %g %g\n", memory, float32, bfloat16);
}
