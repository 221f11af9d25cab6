// A plan: what the shim needs to know to run one kernel, and its machine code.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "plan_format.h"  // Generated from compiler/plan_format.py, which says what the fields mean.

namespace ipu {

class Keeper;
struct SizedSchedule;

struct Plan : PlanRecord {
  int64_t id = 0;                                // The last word of its seal.
  std::shared_ptr<const char> image;             // Unmapped with the plan.
  std::vector<std::shared_ptr<Keeper>> keepers;  // One for each preparation.

  mutable std::mutex mutex;
  mutable std::shared_ptr<const SizedSchedule> latest;  // Most calls have the sizes of the one before.
};

// A plan holds code, so only the process that wrote it may run it. It ends in a digest keyed by this
// process's secret, and anything else is refused before it is read.
absl::Status ParsePlan(absl::string_view sealed, Plan* plan);

// A routine is sealed likewise. `nodes` is the serialized GraphDef of those that it runs.
absl::Status ParseRoutine(absl::string_view sealed, Routine* routine, std::string* nodes,
                          std::shared_ptr<const char>* code);

// Wraps rather than overflows, since the sizes are checked only once they are all known.
inline int64_t Evaluate(const Size& size, const int64_t* symbols) {
  uint64_t sum = size.constant;
  for (const Term& term : size.terms) {
    uint64_t product = term.coefficient;
    for (int64_t symbol : term.symbols) product *= symbols[symbol];
    sum += product;
  }
  return sum;
}

}  // namespace ipu
