#include "launch.h"

#include <cstdlib>

namespace ipu {
namespace {

namespace tf = tensorflow;

using StepFunction = void (*)(char* const* operands, const int64_t* parameters, int64_t rows);

constexpr int64_t kLine = 64;
constexpr int64_t kChunkCycles = 12'000;   // The least work that is worth handing to another thread.
constexpr int64_t kWakeCycles = 100'000;   // The least work in a kernel that is worth waking one for.
constexpr int64_t kScratchBytes = 4 << 20;  // A block is cut to fit this, down to a single row.
constexpr int64_t kKeptScratchBytes = 16 << 20;

int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t RoundUp(int64_t a, int64_t b) { return DivideUp(a, b) * b; }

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
};

// An operand with its sizes evaluated. Its address is linear in the block's coordinates.
struct Address {
  intptr_t base, in_scratch;
  int64_t strides[kCoordinates];
};

// Gives values to the symbols of a product that still have none, if it has at most `most` factors. Of
// several that appear only together, any split of the product serves. An empty size fits no plan.
bool Solve(const Size& size, int64_t actual, size_t most, int64_t* symbols) {
  if (size.terms.empty() || size.terms[0].symbols.size() > most) return true;
  int64_t* unknown = nullptr;
  for (int64_t symbol : size.terms[0].symbols) {
    if (symbols[symbol] == 0) *(unknown = &symbols[symbol]) = 1;
  }
  return unknown == nullptr || (*unknown = actual / size(symbols)) > 0;
}

// Calls `visit(expected, actual)` on each number in a signature, until it returns false.
template <class Visit>
bool Compare(const Signature& signature, const tf::Tensor& tensor, Visit visit) {
  if (tensor.dtype() != signature.dtype) return false;
  if (signature.flat) return visit(signature.shape[0], tensor.NumElements());
  if (tensor.dims() != static_cast<int>(signature.shape.size())) return false;
  for (int axis = 0; axis < tensor.dims(); ++axis) {
    if (!visit(signature.shape[axis], tensor.dim_size(axis))) return false;
  }
  if (static_cast<int64_t>(signature.values.size()) > tensor.NumElements()) return false;
  for (size_t i = 0; i < signature.values.size(); ++i) {
    const int64_t value = tensor.dtype() == tf::DT_INT32 ? static_cast<const int32_t*>(tensor.data())[i]
                                                         : static_cast<const int64_t*>(tensor.data())[i];
    if (!visit(signature.values[i], value)) return false;
  }
  return true;
}

}  // namespace

Launch::Launch(const Plan& plan, tf::OpKernelContext* context, absl::Span<tf::Tensor* const> variables)
    : plan_(plan), context_(context), variables_(variables), symbols_(plan.symbols) {}

const tf::Tensor& Launch::Argument(size_t index) const {
  return index < plan_.inputs.size() ? context_->input(index) : *variables_[index - plan_.inputs.size()];
}

bool Launch::Bind() {
  auto all = [&](auto visit) {
    size_t index = 0;
    for (const auto* signatures : {&plan_.inputs, &plan_.variables}) {
      for (const Signature& signature : *signatures) {
        if (!Compare(signature, Argument(index++), visit)) return false;
      }
    }
    return true;
  };
  int64_t* symbols = symbols_.data();
  return all([&](const Size& size, int64_t actual) { return Solve(size, actual, 1, symbols); }) &&
         all([&](const Size& size, int64_t actual) { return Solve(size, actual, SIZE_MAX, symbols); }) &&
         all([&](const Size& size, int64_t actual) { return size(symbols) == actual; });
}

absl::Status Launch::Run(bool* accepted) {
  tf::Tensor arena;
  if (plan_.arena_bytes) TF_RETURN_IF_ERROR(context_->allocate_temp(tf::DT_UINT8, {plan_.arena_bytes}, &arena));
  bases_.resize(plan_.slots.size());
  tensors_.resize(plan_.slots.size());
  for (size_t i = 0; i < plan_.slots.size(); ++i) {
    const Slot& slot = plan_.slots[i];
    if (slot.kind == kArgument) bases_[i] = static_cast<char*>(Argument(i).data());
    if (slot.kind == kArena) bases_[i] = static_cast<char*>(arena.data()) + slot.source;
    if (slot.kind == kConstant) bases_[i] = (char*)(plan_.constants.data()) + slot.source;
  }

  int64_t cycles = 0;
  for (const Phase& phase : plan_.phases) {
    if (phase.chunks_symbol >= 0) symbols_[phase.chunks_symbol] = Chunks(phase);
    const int64_t phase_cycles = phase.cycles(symbols_.data());
    if (phase_cycles >= 2 * kChunkCycles) cycles += phase_cycles;
  }
  Team team(cycles < kWakeCycles ? nullptr : context_->device()->tensorflow_cpu_worker_threads()->workers);
  tf::port::ScopedFlushDenormal flush;
  *accepted = true;
  for (const Phase& phase : plan_.phases) {
    for (int64_t slot : phase.allocate) TF_RETURN_IF_ERROR(Allocate(slot));
    TF_RETURN_IF_ERROR(RunPhase(phase, team));
    for (int64_t slot : phase.checks) *accepted &= *bases_[slot] == 0;
    if (!*accepted) break;
    for (int64_t slot : phase.release) tensors_[slot] = tf::Tensor();
  }
  return absl::OkStatus();
}

// An argument's memory is taken over only if nothing else refers to it.
absl::Status Launch::Allocate(int64_t index) {
  const Slot& slot = plan_.slots[index];
  const auto dtype = static_cast<tf::DataType>(slot.dtype);
  const int64_t inputs = plan_.inputs.size(), source = slot.source;
  tf::Tensor& tensor = tensors_[index];
  tf::TensorShape shape;
  TF_RETURN_IF_ERROR(shape.AddDimWithStatus(slot.size(symbols_.data())));
  if (source >= 0 && plan_.slots[source].kind == kAllocated) {
    tensor = tensors_[source];
  } else if (source >= 0 && source < inputs) {
    TF_RETURN_IF_ERROR(context_->forward_input_or_allocate_temp({static_cast<int>(source)}, dtype, shape, &tensor));
  } else if (source >= 0 && Argument(source).RefCountIsOne()) {
    tensor = Argument(source);
  } else {
    TF_RETURN_IF_ERROR(context_->allocate_temp(dtype, shape, &tensor));
  }
  bases_[index] = static_cast<char*>(tensor.data());
  return absl::OkStatus();
}

absl::Status Launch::RunPhase(const Phase& phase, Team& team) {
  const int64_t* symbols = symbols_.data();
  const int64_t middle = phase.grid[1](symbols), inner = phase.grid[2](symbols);
  const int64_t rows = phase.grid[0](symbols) * middle * inner;
  const int64_t chunks = phase.chunks_symbol < 0 ? Chunks(phase) : symbols[phase.chunks_symbol];
  const int64_t share = DivideUp(rows, chunks);
  const int64_t chunk_rows = share < 4 * phase.granule ? share : RoundUp(share, phase.granule);

  int64_t row_bytes = 1, scratch_bytes = 0;
  for (const Size& size : phase.scratch) row_bytes += size(symbols);
  int64_t block = std::clamp<int64_t>(kScratchBytes / row_bytes, 1, std::min(phase.block, chunk_rows));
  if (block > phase.granule && block < chunk_rows) block -= block % phase.granule;
  absl::InlinedVector<int64_t, 8> places;
  for (const Size& size : phase.scratch) {
    places.push_back(scratch_bytes);
    scratch_bytes += RoundUp(size(symbols) * block, kLine) + kLine;  // The extra line staggers cache sets.
  }

  absl::InlinedVector<Address, 8> addresses;
  absl::InlinedVector<int64_t, 16> parameters;
  size_t widest = 0, prologue_addresses = 0, prologue_parameters = 0;
  for (const auto* steps : {&phase.prologue, &phase.steps}) {
    prologue_addresses = addresses.size(), prologue_parameters = parameters.size();
    for (const Step& step : *steps) {
      widest = std::max(widest, step.operands.size());
      for (const Size& size : step.parameters) parameters.push_back(size(symbols));
      for (const Operand& operand : step.operands) {
        const bool in_scratch = operand.slot < 0;
        const intptr_t base = in_scratch ? places[~operand.slot] : reinterpret_cast<intptr_t>(bases_[operand.slot]);
        Address& address = addresses.emplace_back(Address{base + operand.offset(symbols), in_scratch ? -1 : 0, {}});
        for (size_t i = 0; i < operand.strides.size(); ++i) address.strides[i] = operand.strides[i](symbols);
      }
    }
  }

  std::atomic<bool> out_of_memory{false};
  team.Run(chunks, [&](int64_t chunk) {
    static thread_local Scratch scratch;
    if (scratch.bytes < scratch_bytes) scratch.Resize(scratch_bytes);
    if (scratch.bytes < scratch_bytes) return void(out_of_memory = true);
    const auto scratch_base = reinterpret_cast<intptr_t>(scratch.data);
    absl::InlinedVector<char*, 64> pointers(widest);

    auto run = [&](const std::vector<Step>& steps, const Address* address, const int64_t* parameter, int64_t row,
                   int64_t count) {
      const int64_t i = row / inner / middle, j = row / inner % middle, k = row % inner;
      for (const Step& step : steps) {
        for (size_t n = 0; n < step.operands.size(); ++n, ++address) {
          const int64_t* s = address->strides;
          pointers[n] = reinterpret_cast<char*>(address->base + (scratch_base & address->in_scratch) + chunk * s[0] +
                                                i * s[1] + j * s[2] + k * s[3]);
        }
        reinterpret_cast<StepFunction>(step.address)(pointers.data(), parameter, count);
        parameter += step.parameters.size();
      }
    };
    run(phase.prologue, addresses.data(), parameters.data(), 0, 1);
    for (int64_t row = chunk * chunk_rows, end = std::min(rows, row + chunk_rows); row < end;) {
      const int64_t count = std::min({block, end - row, inner - row % inner});
      run(phase.steps, addresses.data() + prologue_addresses, parameters.data() + prologue_parameters, row, count);
      row += count;
    }
    if (scratch.bytes > kKeptScratchBytes) scratch.Resize(kLine);
  });
  if (out_of_memory) return absl::ResourceExhaustedError("Out of memory for a kernel's scratch space.");
  return absl::OkStatus();
}

// Depends on sizes and the thread count alone, so sums are combined in the same order on every run.
int64_t Launch::Chunks(const Phase& phase) const {
  const int64_t* symbols = symbols_.data();
  const int64_t threads = context_->device()->tensorflow_cpu_worker_threads()->num_threads;
  const int64_t rows = phase.grid[0](symbols) * phase.grid[1](symbols) * phase.grid[2](symbols);
  const int64_t worthwhile = std::min(rows, phase.cycles(symbols) / kChunkCycles);
  if (worthwhile <= threads || threads == 1) return std::clamp<int64_t>(worthwhile, 1, threads);
  const int64_t each = std::min({worthwhile / threads / 4, rows / phase.block / threads, phase.chunks_per_thread});
  return threads * std::max<int64_t>(each, 1);
}

tf::TensorShape Launch::Shape(const std::vector<Size>& sizes) const {
  tf::TensorShape shape;
  for (const Size& size : sizes) shape.AddDim(size(symbols_.data()));
  return shape;
}

tf::Tensor Launch::View(int64_t slot, const tf::TensorShape& shape) const {
  tf::Tensor view;
  CHECK(view.CopyFrom(plan_.slots[slot].kind == kArgument ? Argument(slot) : tensors_[slot], shape));
  return view;
}

}  // namespace ipu
