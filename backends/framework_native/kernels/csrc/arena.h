// Zeroed memory that the system commits only when it is touched, freed all at once.
#pragma once

#include <vector>

#include "isa.h"

namespace infer {

constexpr Index ceil_div(Index count, Index unit) { return (count + unit - 1) / unit; }
constexpr Index round_up(Index count, Index unit) { return ceil_div(count, unit) * unit; }

// Returns the whole pages within some of an arena's bytes to the system. They stay usable, and read as zeros.
void give_back(char* start, Index count);

class Arena {
 public:
  enum class Use { dense, sparse };  // sparse memory is committed in small pages

  explicit Arena(Use use = Use::dense) : use(use) {}
  Arena(const Arena&) = delete;
  ~Arena();

  // Consecutive allocations are neighbours, so prefetching past one matrix reaches the next.
  char* bytes(Index count);
  float* floats(Index count) { return reinterpret_cast<float*>(bytes(count * sizeof(float))); }

 private:
  struct Mapping {
    void* start;
    Index size;
  };
  const Use use;
  std::vector<Mapping> mappings;
  char* next = nullptr;
  Index left = 0;
};

}  // namespace infer
