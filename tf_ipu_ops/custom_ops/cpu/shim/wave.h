// Runs the phases of one wave: calls their generated code piece by piece and block by block.
#pragma once

#include "plan.h"
#include "team.h"

namespace ipu {

// `bases` has the address of each slot.
absl::Status RunWave(const Plan& plan, const Wave& wave, const int64_t* symbols, char* const* bases, Team& team);

class SizedPhase;

// A wave that runs many times with the same sizes. If it is small, its calls are listed once and for all.
class RepeatedWave {
 public:
  RepeatedWave(const Plan& plan, const Wave& wave, const int64_t* symbols);
  RepeatedWave(RepeatedWave&&);
  ~RepeatedWave();

  absl::Status Run(char* const* bases, Team& team);

 private:
  struct Call {
    const char* code;
    size_t first_pointer;
    const int64_t* parameters;
    int64_t rows, columns;
  };

  void ListCalls();

  std::vector<SizedPhase> phases_;
  std::vector<int64_t> counts_;
  int64_t chunks_ = 0, scratch_bytes_ = 0;
  std::vector<Call> calls_;
  std::vector<std::pair<int64_t, intptr_t>> places_;  // A slot, which is negative for scratch, and an offset in it.
  std::vector<char*> pointers_;
};

}  // namespace ipu
