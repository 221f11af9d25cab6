// A launch plan: what the shim needs to know to run one kernel. `plan.py` writes it, field by field
// in the order of these structs, and documents what the fields mean.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace ipu {

// A polynomial in the sizes that are known only at run time.
struct Size {
  struct Term {
    int64_t coefficient;
    std::vector<int64_t> symbols;
  };
  int64_t constant;
  std::vector<Term> terms;

  int64_t operator()(const int64_t* symbols) const {
    int64_t sum = constant;
    for (const Term& term : terms) {
      int64_t product = term.coefficient;
      for (int64_t symbol : term.symbols) product *= symbols[symbol];
      sum += product;
    }
    return sum;
  }
};

struct Signature {
  int64_t dtype;
  int64_t flat;
  std::vector<Size> shape, values;
};

enum SlotKind : int64_t { kArgument, kConstant, kArena, kAllocated, kPosition };

struct Slot {
  int64_t kind, dtype;
  Size size;
  int64_t source;
};

struct Result {
  int64_t slot;
  std::vector<Size> shape;
};

// A block's coordinates: its chunk, then up to three grid axes.
constexpr int kCoordinates = 4;

struct Operand {
  int64_t slot;
  Size offset;
  std::vector<Size> strides;
};

struct Step {
  int64_t address;
  std::vector<Operand> operands;
  std::vector<Size> parameters;
};

struct Phase {
  std::vector<Size> grid;
  Size cycles;
  int64_t block, granule, chunks_symbol, chunks_per_thread;
  std::vector<Size> scratch;
  std::vector<int64_t> allocate, release, checks;
  std::vector<Step> prologue, steps;
};

struct Plan {
  int64_t symbols, arena_bytes;
  std::vector<Signature> inputs, variables;
  std::vector<Slot> slots;
  std::vector<Phase> phases;
  std::vector<Result> outputs;
  std::vector<int64_t> assigned;
  std::vector<int64_t> constants;
};

// A plan holds code addresses, so only the process that wrote it may run it. It ends in a digest
// keyed by this process's secret, and anything else is refused before it is read.
absl::Status ParsePlan(absl::string_view sealed, Plan* plan);

}  // namespace ipu
