// Runs the phases of one wave: calls their generated code piece by piece and block by block.
#pragma once

#include "plan.h"
#include "team.h"

namespace ipu {

class SizedPhase;

// A wave with its sizes evaluated. Several calls may run it at once.
class SizedWave {
 public:
  SizedWave(const Plan& plan, const Wave& wave, const int64_t* symbols);
  SizedWave(SizedWave&&);
  ~SizedWave();

  const Wave& wave() const { return wave_; }

  // `bases` has the address of each slot.
  absl::Status Run(char* const* bases, Team& team) const;

 protected:
  const Plan& plan_;
  const Wave& wave_;
  std::vector<SizedPhase> phases_;
  absl::InlinedVector<int64_t, 2> counts_;
};

// A wave that one caller runs many times. If it is small, its calls are listed once and for all.
class RepeatedWave : private SizedWave {
 public:
  RepeatedWave(const Plan& plan, const Wave& wave, const int64_t* symbols);

  absl::Status Run(char* const* bases, Team& team);

 private:
  struct Call {
    const char* code;
    size_t first_pointer;
    const int64_t* parameters;
    int64_t rows, columns;
  };

  void ListCalls();

  int64_t chunks_ = 0, scratch_bytes_ = 0;
  std::vector<Call> calls_;
  std::vector<std::pair<int64_t, intptr_t>> places_;  // A slot, which is negative for scratch, and an offset in it.
  std::vector<char*> pointers_;
};

}  // namespace ipu
