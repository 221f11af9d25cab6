// Runs the phases of one wave: calls their generated code piece by piece and block by block.
#pragma once

#include "plan.h"
#include "team.h"

namespace ipu {

// `bases` has the address of each slot.
absl::Status RunWave(const Plan& plan, const Wave& wave, const int64_t* symbols, char* const* bases, Team& team);

}  // namespace ipu
