#include "wave.h"

#include <cstdlib>
#include <mutex>

namespace ipu {
namespace {

using StepFunction = void (*)(char* const* operands, const int64_t* parameters, int64_t rows, int64_t columns);

constexpr int64_t kLine = 64;
constexpr int64_t kKeptScratchBytes = 16 << 20;
constexpr int64_t kMostListedBlocks = 256;
constexpr int kCoordinates = 2 + kGridRank;  // The slab, the panel, and the grid's axes.

int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Each thread keeps its scratch memory, so that it is still in cache at the next call.
struct Scratch {
  char* data = nullptr;
  int64_t bytes = 0;

  void Resize(int64_t wanted) {
    std::free(data);
    data = static_cast<char*>(std::aligned_alloc(kLine, wanted));
    bytes = data ? wanted : 0;
  }
  ~Scratch() { std::free(data); }

  // Calls `work` with this thread's memory. False if there is not enough.
  template <class Work>
  static bool Lend(int64_t wanted, Work work) {
    Scratch& scratch = Own();
    if (scratch.bytes < wanted) scratch.Resize(wanted);
    if (scratch.bytes < wanted) return false;
    work(scratch.data);
    if (scratch.bytes > kKeptScratchBytes) scratch.Resize(kLine);
    return true;
  }
  static Scratch& Own() {
    static thread_local Scratch scratch;
    return scratch;
  }
};

absl::Status ScratchStatus(bool had_enough) {
  return had_enough ? absl::OkStatus() : absl::ResourceExhaustedError("Out of memory for a kernel's scratch space.");
}

}  // namespace

// A phase with its sizes evaluated.
class SizedPhase {
 public:
  // An operand's place in its slot, or in scratch if that is negative, is linear in the block's coordinates.
  struct Address {
    int64_t slot, start, strides[kCoordinates];

    intptr_t Offset(const int64_t* at) const {
      intptr_t offset = start;
      for (int i = 0; i < kCoordinates; ++i) offset += at[i] * strides[i];
      return offset;
    }
  };

  struct Block {
    int64_t at[kCoordinates], rows, columns;
  };

  SizedPhase(const Plan& plan, const Phase& phase, const int64_t* symbols) : plan_(plan), phase_(phase) {
    const auto value = [&](const Size& size) { return Evaluate(size, symbols); };
    for (size_t axis = 0; axis < phase.grid.size(); ++axis) rows_ *= grid_[axis] = value(phase.grid[axis]);
    unit_ = value(phase.unit), block_ = value(phase.block), slabs_ = value(phase.slabs);
    columns_ = value(phase.columns), panels_ = DivideUp(columns_, phase.panel), chunks_ = value(phase.chunks);
    absl::InlinedVector<int64_t, 8> places;
    for (const Size& size : phase.scratch) {
      places.push_back(scratch_bytes_);
      scratch_bytes_ += (DivideUp(value(size), kLine) + 1) * kLine;  // The extra line staggers cache sets.
    }
    for (const auto* steps : {&phase.prologue, &phase.steps}) {
      prologue_addresses_ = addresses_.size(), prologue_parameters_ = parameters_.size();
      for (const Step& step : *steps) {
        widest_ = std::max(widest_, step.operands.size());
        for (const Size& size : step.parameters) parameters_.push_back(value(size));
        for (const Operand& operand : step.operands) {
          const int64_t start = (operand.slot < 0 ? places[~operand.slot] : 0) + value(operand.offset);
          Address& address = addresses_.emplace_back(Address{operand.slot, start, {}});
          for (size_t i = 0; i < operand.strides.size(); ++i) address.strides[i] = value(operand.strides[i]);
        }
      }
    }
  }

  int64_t chunks() const { return chunks_; }
  int64_t scratch_bytes() const { return scratch_bytes_; }

  // No fewer than it has.
  int64_t most_blocks() const { return panels_ * (slabs_ + rows_ / block_ + rows_ / grid_[last_axis()]); }

  // False if there is no memory for its scratch buffers.
  bool RunChunk(int64_t chunk, char* const* bases) const {
    return Scratch::Lend(scratch_bytes_, [&](char* scratch) {
      absl::InlinedVector<char*, 128> pointers(widest_);
      Visit(chunk, [&](const char* code, absl::Span<const Address> addresses, const int64_t* parameters, Block& block) {
        char** pointer = pointers.data();
        for (const Address& x : addresses) *pointer++ = Pointer(x.slot, x.Offset(block.at), bases, scratch);
        reinterpret_cast<StepFunction>(code)(pointers.data(), parameters, block.rows, block.columns);
      });
    });
  }

  // Tells `call` of each call of generated code that a chunk comes to.
  template <class Call>
  void Visit(int64_t chunk, Call call) const {
    const int64_t pieces = slabs_ * panels_, end = (chunk + 1) * pieces / chunks_;
    for (int64_t piece = chunk * pieces / chunks_; piece < end; ++piece) {
      VisitPiece(piece / panels_, piece % panels_, call);
    }
  }

  static char* Pointer(int64_t slot, intptr_t offset, char* const* bases, char* scratch) {
    return reinterpret_cast<char*>(reinterpret_cast<intptr_t>(slot < 0 ? scratch : bases[slot]) + offset);
  }

 private:
  int last_axis() const { return std::max<int>(phase_.grid.size(), 1) - 1; }

  template <class Call>
  void VisitPiece(int64_t slab, int64_t panel, Call& call) const {
    Block block{{slab, panel}, 1, std::min(phase_.panel, columns_ - panel * phase_.panel)};
    auto run = [&](const std::vector<Step>& steps, const Address* address, const int64_t* parameter) {
      for (const Step& step : steps) {
        const char* code = plan_.image.get() + plan_.functions[step.function];
        call(code, absl::MakeConstSpan(address, step.operands.size()), parameter, block);
        address += step.operands.size(), parameter += step.parameters.size();
      }
    };
    run(phase_.prologue, addresses_.data(), parameters_.data());
    const int64_t units = DivideUp(rows_, unit_), end = std::min(rows_, (slab + 1) * units / slabs_ * unit_);
    const int last = last_axis();
    for (int64_t row = slab * units / slabs_ * unit_; row < end; row += block.rows) {
      int64_t rest = row;
      for (int axis = last; axis > 0; --axis) block.at[2 + axis] = rest % grid_[axis], rest /= grid_[axis];
      block.at[2] = rest;
      block.rows = std::min({block_, end - row, grid_[last] - block.at[2 + last]});
      run(phase_.steps, addresses_.data() + prologue_addresses_, parameters_.data() + prologue_parameters_);
    }
  }

  const Plan& plan_;
  const Phase& phase_;
  int64_t grid_[kGridRank] = {1}, rows_ = 1, unit_, block_, slabs_, columns_, panels_, chunks_, scratch_bytes_ = 0;
  absl::InlinedVector<Address, 8> addresses_;
  absl::InlinedVector<int64_t, 16> parameters_;
  size_t widest_ = 0, prologue_addresses_ = 0, prologue_parameters_ = 0;
};

namespace {

// While it is on, the caller runs every chunk itself. For each wave it notes the plan's id, the numbers of the schedule
// and of the wave (-1 in a preparation), the team's threads, the scratch bytes of each, how many phases there are and
// how many chunks each has, and then the clock's nanoseconds at the start and after each chunk.
struct Stopwatch {
  std::atomic<bool> on{false};
  std::mutex mutex;
  std::vector<int64_t> notes;

  void Run(const Plan& plan, const Wave& wave, const Team& team, absl::Span<const SizedPhase> phases,
           absl::Span<const int64_t> counts, Team::Job job) {
    const auto now = [] { return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1); };
    int64_t schedule = -1, number = -1, scratch = 0;
    for (const SizedPhase& phase : phases) scratch = std::max(scratch, phase.scratch_bytes());
    for (size_t i = 0; i < plan.schedules.size(); ++i) {
      for (size_t j = 0; j < plan.schedules[i].waves.size(); ++j) {
        if (&plan.schedules[i].waves[j] == &wave) schedule = i, number = j;
      }
    }
    std::lock_guard lock(mutex);
    notes.insert(notes.end(), {plan.id, schedule, number, team.threads(), scratch, static_cast<int64_t>(counts.size())});
    notes.insert(notes.end(), counts.begin(), counts.end());
    notes.push_back(now());
    Team(nullptr).Run(counts, [&](int64_t phase, int64_t chunk) {
      job(phase, chunk);
      notes.push_back(now());
    });
  }
};
Stopwatch& stopwatch = *new Stopwatch;

}  // namespace

SizedWave::SizedWave(const Plan& plan, const Wave& wave, const int64_t* symbols) : plan_(plan), wave_(wave) {
  phases_.reserve(wave.phases.size());
  for (const Phase& phase : wave.phases) counts_.push_back(phases_.emplace_back(plan, phase, symbols).chunks());
}

SizedWave::SizedWave(SizedWave&&) = default;
SizedWave::~SizedWave() = default;

absl::Status SizedWave::Run(char* const* bases, Team& team) const {
  std::atomic<bool> out_of_memory{false};
  const auto job = [&](int64_t phase, int64_t chunk) {
    if (!phases_[phase].RunChunk(chunk, bases)) out_of_memory = true;
  };
  stopwatch.on ? stopwatch.Run(plan_, wave_, team, phases_, counts_, job) : team.Run(counts_, job);
  return ScratchStatus(!out_of_memory);
}

RepeatedWave::RepeatedWave(const Plan& plan, const Wave& wave, const int64_t* symbols)
    : SizedWave(plan, wave, symbols) {
  int64_t blocks = 0;
  for (const SizedPhase& phase : phases_) {
    chunks_ += phase.chunks();
    blocks += phase.most_blocks() - 1;
    scratch_bytes_ = std::max(scratch_bytes_, phase.scratch_bytes());
  }
  if (blocks <= kMostListedBlocks) ListCalls();
}

void RepeatedWave::ListCalls() {
  const auto list = [&](const char* code, auto addresses, const int64_t* parameters, const SizedPhase::Block& block) {
    calls_.push_back({code, places_.size(), parameters, block.rows, block.columns});
    for (const SizedPhase::Address& x : addresses) places_.emplace_back(x.slot, x.Offset(block.at));
  };
  for (const SizedPhase& phase : phases_) {
    for (int64_t chunk = 0; chunk < phase.chunks(); ++chunk) phase.Visit(chunk, list);
  }
  pointers_.resize(places_.size());
}

absl::Status RepeatedWave::Run(char* const* bases, Team& team) {
  if (calls_.empty() || (chunks_ > 1 && team.threads() > 1)) {
    std::atomic<bool> out_of_memory{false};
    team.Run(counts_, [&](int64_t phase, int64_t chunk) {
      if (!phases_[phase].RunChunk(chunk, bases)) out_of_memory = true;
    });
    return ScratchStatus(!out_of_memory);
  }
  return ScratchStatus(Scratch::Lend(scratch_bytes_, [&](char* scratch) {
    char** pointer = pointers_.data();
    for (const auto& [slot, offset] : places_) *pointer++ = SizedPhase::Pointer(slot, offset, bases, scratch);
    for (const Call& x : calls_) {
      reinterpret_cast<StepFunction>(x.code)(pointers_.data() + x.first_pointer, x.parameters, x.rows, x.columns);
    }
  }));
}

}  // namespace ipu

// Starting it forgets the earlier notes. Gives the address of the notes and their number.
extern "C" __attribute__((visibility("default"))) void ipu_stopwatch(int64_t on, int64_t notes[2]) {
  std::lock_guard lock(ipu::stopwatch.mutex);
  if ((ipu::stopwatch.on = on)) ipu::stopwatch.notes.clear();
  notes[0] = reinterpret_cast<int64_t>(ipu::stopwatch.notes.data());
  notes[1] = ipu::stopwatch.notes.size();
}
