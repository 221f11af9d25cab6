// The memory in which a routine's machine code keeps registers, and the traffic between that and their tensors.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>

#include "packed_list.h"
#include "plan.h"
#include "team.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/framework/tensor_util.h"
#include "tensorflow/core/lib/random/random_distributions_utils.h"

namespace ipu {

class Frame {
 public:
  using Tensor = tensorflow::Tensor;

  Frame(const Routine& routine, const char* code, Tensor* registers, tensorflow::OpKernelContext* context)
      : routine_(routine),
        code_(reinterpret_cast<Code>(code)),
        registers_(registers),
        context_(context),
        allocator_(context->get_allocator({})),
        pitch_((routine.frame_bytes / kLine + 1) * kLine),
        where_(routine.registers, kTensor),
        slots_(routine.cells.size()) {}

  // Runs the code from `*next`, and sets that to where it stopped. False if a register is not as the code expects.
  bool Run(const Entry& entry, size_t* next, Team& team) TF_NO_THREAD_SAFETY_ANALYSIS {
    if (!memory_ && !Allocate(entry)) return false;
    locks_.clear();
    for (int64_t index : entry.needed) {
      if (!Enter(index, entry, team)) return false;
    }
    std::sort(locks_.begin(), locks_.end());  // By address, as TensorFlow's own ops do, and writers first.
    const auto is_first = [&](size_t i) { return !i || locks_[i].variable != locks_[i - 1].variable; };
    for (size_t i = 0; i < locks_.size(); ++i) {
      if (is_first(i)) locks_[i].only_reads ? locks_[i].variable->mu()->lock_shared() : locks_[i].variable->mu()->lock();
    }
    const bool fits = std::all_of(locks_.begin(), locks_.end(), [&](const Lock& lock) { return EnterVariable(lock); });
    const int64_t allowance = std::clamp(kMostInstructions / frames_, kPatience / 16, kPatience);
    if (fits) EachFrame(team, [&](char* frame, int64_t) {
      new (frame) Header{0, allowance, BoxMuller};
      code_(frame, *next);
    });
    for (size_t i = 0; i < locks_.size(); ++i) {
      if (!is_first(i)) continue;
      locks_[i].only_reads ? locks_[i].variable->mu()->unlock_shared() : locks_[i].variable->mu()->unlock();
    }
    if (!fits) return false;
    for (int64_t index : entry.changed) {
      if (routine_.cells[index].holding == Holding::VALUE) where_[index] = kFrame;
    }
    *next = reinterpret_cast<Header*>(memory_)->stop;
    if (*next == routine_.instructions.size()) return true;
    for (int64_t index : routine_.instructions[*next].stale) registers_[index] = Tensor();
    return true;
  }

  // Brings a register's tensor up to date. False if there is no memory for it.
  bool Fetch(int64_t index) {
    if (where_[index] != kFrame) return true;
    const Cell& cell = routine_.cells[index];
    std::array<Tensor, 2>& spares = slots_[index].spares;
    registers_[index] = Tensor();
    if (!spares[0].RefCountIsOne()) std::swap(spares[0], spares[1]);
    if (!spares[0].RefCountIsOne()) {
      tensorflow::TensorShape shape(cell.shape);
      if (cell.is_cut) shape.set_dim(0, std::max(rows_, routine_.chunk));
      spares[0] = Tensor(allocator_, Dtype(cell), shape);
    }
    registers_[index] = cell.is_cut ? std::exchange(spares[0], Tensor()) : spares[0];
    char* data = static_cast<char*>(registers_[index].data());
    for (int64_t i = 0; data && i < (cell.is_cut ? frames_ : 1); ++i) {
      Copy</*to_frame=*/false>(cell, memory_ + i * pitch_, data + Skipped(cell, i));
    }
    if (data && IsShort(cell)) registers_[index] = registers_[index].Slice(0, rows_);
    where_[index] = kBoth;
    return data;
  }

  // Notes that a register is given another tensor.
  void Outdate(int64_t index) { where_[index] = kTensor; }

 private:
  using Code = void (*)(void* frame, int64_t instruction);
  enum Where : char { kTensor, kFrame, kBoth };
  struct Header {
    int64_t stop, allowance;
    void (*box_muller)(char* words, int64_t count);
  };
  struct Slot {
    std::array<Tensor, 2> spares;
    tensorflow::core::RefCountPtr<tensorflow::Var> variable;
    std::vector<char> filled;
    int packings = 0;
  };
  struct Lock {
    tensorflow::Var* variable;
    bool only_reads;
    int64_t index;
    bool operator<(const Lock& x) const { return std::tie(variable, only_reads) < std::tie(x.variable, x.only_reads); }
  };

  // A long list that keeps being unpacked, or cannot be packed, must not cost its length in every iteration.
  static constexpr int kMostPackings = 16, kShortList = 64;

  // The code returns after about so many machine instructions, in one frame and in all, so that variables are unlocked
  // and cancellation is noticed.
  static constexpr int64_t kPatience = 200'000, kMostInstructions = 100 * kPatience;
  static constexpr int64_t kLine = 64, kMostBytes = 32 << 20, kRunsOfFramesPerThread = 8;

  static tensorflow::DataType Dtype(const Cell& cell) { return static_cast<tensorflow::DataType>(cell.dtype); }

  static void BoxMuller(char* words, int64_t count) {
    for (char* pair = words; pair < words + 4 * count; pair += 8) {
      uint32_t bits[2];
      float numbers[2];
      std::memcpy(bits, pair, sizeof bits);
      tensorflow::random::BoxMullerFloat(bits[0], bits[1], numbers, numbers + 1);
      std::memcpy(pair, numbers, sizeof numbers);
    }
  }

  bool Allocate(const Entry& entry) {
    rows_ = routine_.rows;
    for (int64_t index : entry.needed) {
      if (!rows_ && routine_.cells[index].is_cut && registers_[index].dims()) rows_ = registers_[index].dim_size(0);
    }
    frames_ = routine_.chunk ? (rows_ + routine_.chunk - 1) / routine_.chunk : 1;
    if (!frames_ || frames_ > kMostBytes / pitch_) return false;
    storage_ = Tensor(allocator_, tensorflow::DT_UINT8, {frames_ * pitch_});
    memory_ = static_cast<char*>(storage_.data());
    return memory_ && std::memset(memory_, 0, frames_ * pitch_);
  }

  template <class Work>
  void EachFrame(Team& team, Work work) {
    if (frames_ == 1) return work(memory_, 0);
    const int64_t runs = std::min(frames_, kRunsOfFramesPerThread * team.threads());
    team.Run({runs}, [&](int64_t, int64_t run) {
      for (int64_t i = run * frames_ / runs; i < (run + 1) * frames_ / runs; ++i) work(memory_ + i * pitch_, i);
    });
  }

  static int64_t Bytes(const Cell& cell) {
    const int64_t itemsize = tensorflow::DataTypeSize(Dtype(cell));
    return std::accumulate(cell.shape.begin(), cell.shape.end(), itemsize, std::multiplies());
  }

  // The bytes of a tensor that lie before a frame's rows. The last frame repeats some of those before it.
  int64_t Skipped(const Cell& cell, int64_t frame) const {
    const int64_t chunk = routine_.chunk;
    return cell.is_cut && frame ? std::min(frame * chunk, rows_ - chunk) * (Bytes(cell) / chunk) : 0;
  }

  bool IsShort(const Cell& cell) const { return cell.is_cut && rows_ < routine_.chunk; }

  // The elements of a register's tensor. If it has fewer rows than a chunk, they are repeated to fill one.
  char* Elements(int64_t index) {
    const Cell& cell = routine_.cells[index];
    char* data = static_cast<char*>(registers_[index].data());
    if (!IsShort(cell)) return data;
    std::vector<char>& filled = slots_[index].filled;
    const int64_t bytes = Bytes(cell), given = bytes / routine_.chunk * rows_;
    filled.resize(bytes);
    for (int64_t i = 0; i < bytes; i += given) std::memcpy(&filled[i], data, std::min(given, bytes - i));
    return filled.data();
  }

  bool Fits(const Cell& cell, const Tensor& x) const {
    if (x.dtype() != cell.dtype || x.dims() != static_cast<int>(cell.shape.size())) return false;
    for (size_t axis = 0; axis < cell.shape.size(); ++axis) {
      if (x.dim_size(axis) != (cell.is_cut && !axis ? rows_ : cell.shape[axis])) return false;
    }
    return true;
  }

  void Point(const Cell& cell, const void* start) {
    for (int64_t i = 0; i < frames_; ++i) {
      const char* address = static_cast<const char*>(start) + Skipped(cell, i);
      std::memcpy(memory_ + i * pitch_ + cell.offset, &address, sizeof address);
    }
  }

  template <bool to_frame>
  static void Copy(const Cell& cell, char* frame, char* data) {
    const auto copy = [&, start = frame + cell.offset](int64_t i, int64_t at, size_t n) {
      to_frame ? std::memcpy(start + at * n, data + i * n, n) : std::memcpy(data + i * n, start + at * n, n);
    };
    if (cell.positions.empty()) return copy(0, 0, Bytes(cell));
    const int itemsize = tensorflow::DataTypeSize(Dtype(cell));
    for (size_t i = 0; i < cell.positions.size(); ++i) {
      itemsize == 4 ? copy(i, cell.positions[i], 4) : copy(i, cell.positions[i], itemsize);
    }
  }

  bool Enter(int64_t index, const Entry& entry, Team& team) {
    const Cell& cell = routine_.cells[index];
    Tensor& x = registers_[index];
    const bool is_current = where_[index] != kTensor;
    if (is_current && cell.holding == Holding::VALUE) return true;
    const bool changes = std::binary_search(entry.changed.begin(), entry.changed.end(), index);
    if (cell.holding == Holding::VARIABLE) return FindVariable(index, changes);
    if (is_current && !changes) return true;
    if (cell.holding == Holding::LIST) {
      PackedList* list = is_current ? nullptr : Pack(index);
      if ((!is_current && !list) || (changes && !(list = PackedList::Own(x, 0, allocator_)))) return false;
      Point(cell, &list->header);
    } else if (!Fits(cell, x)) {
      return false;
    } else if (cell.holding == Holding::VALUE) {
      char* data = Elements(index);
      EachFrame(team, [&](char* frame, int64_t i) { Copy</*to_frame=*/true>(cell, frame, data + Skipped(cell, i)); });
    } else {
      if (changes && !x.RefCountIsOne()) x = tensorflow::tensor::DeepCopy(x);
      Point(cell, Elements(index));
    }
    where_[index] = kBoth;
    return true;
  }

  PackedList* Pack(int64_t index) {
    const Cell& cell = routine_.cells[index];
    const auto* stock = PackedList::In<tensorflow::TensorList>(registers_[index]);
    if (stock && stock->tensors().size() > kShortList && ++slots_[index].packings > kMostPackings) return nullptr;
    return PackedList::Pack(registers_[index], Dtype(cell), tensorflow::TensorShape(cell.shape), allocator_);
  }

  // Only a handle that keeps its variable alive is sure to find the same one again.
  bool FindVariable(int64_t index, bool changes) {
    Slot& slot = slots_[index];
    if (where_[index] == kTensor) {
      const Tensor& x = registers_[index];
      if (x.dtype() != tensorflow::DT_RESOURCE || x.NumElements() != 1) return false;
      const auto& handle = *static_cast<const tensorflow::ResourceHandle*>(x.data());
      if (!LookupResource(context_, handle, &slot.variable).ok()) return false;
      if (handle.IsRefCounting()) where_[index] = kBoth;
    }
    locks_.push_back({slot.variable.get(), !changes, index});
    return true;
  }

  bool EnterVariable(const Lock& lock) {
    Tensor& value = *lock.variable->tensor();
    if (!lock.variable->is_initialized || !Fits(routine_.cells[lock.index], value)) return false;
    if (!lock.only_reads && !value.RefCountIsOne()) value = tensorflow::tensor::DeepCopy(value);
    Point(routine_.cells[lock.index], value.data());
    return true;
  }

  const Routine& routine_;
  const Code code_;
  Tensor* const registers_;
  tensorflow::OpKernelContext* const context_;
  tensorflow::Allocator* const allocator_;
  const int64_t pitch_;
  int64_t rows_ = 0, frames_ = 0;
  Tensor storage_;
  char* memory_ = nullptr;  // Of all the frames, of which a routine that is cut has one for each chunk of rows.
  std::vector<Where> where_;
  std::vector<Slot> slots_;
  std::vector<Lock> locks_;
};

}  // namespace ipu
