// The memory in which a routine's machine code keeps registers, and the traffic between that and their tensors.
#pragma once

#include <algorithm>
#include <array>

#include "packed_list.h"
#include "plan.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/framework/tensor_util.h"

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
        lines_(routine.frame_bytes / sizeof(Line) + 1),
        where_(routine.registers, kTensor),
        slots_(routine.cells.size()) {}

  // Runs the code from `*next`, and sets that to where it stopped. False if a register is not as the code expects.
  bool Run(const Entry& entry, size_t* next) TF_NO_THREAD_SAFETY_ANALYSIS {
    locks_.clear();
    for (int64_t index : entry.needed) {
      if (!Enter(index, entry)) return false;
    }
    std::sort(locks_.begin(), locks_.end());  // By address, as TensorFlow's own ops do, and writers first.
    const auto is_first = [&](size_t i) { return !i || locks_[i].variable != locks_[i - 1].variable; };
    for (size_t i = 0; i < locks_.size(); ++i) {
      if (is_first(i)) locks_[i].only_reads ? locks_[i].variable->mu()->lock_shared() : locks_[i].variable->mu()->lock();
    }
    const bool fits = std::all_of(locks_.begin(), locks_.end(), [&](const Lock& lock) { return EnterVariable(lock); });
    if (fits) code_(lines_.data(), *next);
    for (size_t i = 0; i < locks_.size(); ++i) {
      if (!is_first(i)) continue;
      locks_[i].only_reads ? locks_[i].variable->mu()->unlock_shared() : locks_[i].variable->mu()->unlock();
    }
    if (!fits) return false;
    for (int64_t index : entry.changed) {
      if (routine_.cells[index].holding == Holding::VALUE) where_[index] = kFrame;
    }
    std::memcpy(next, lines_.data(), sizeof *next);
    if (*next == routine_.instructions.size()) return true;
    for (int64_t index : routine_.instructions[*next].stale) registers_[index] = Tensor();
    return true;
  }

  // Brings a register's tensor up to date.
  void Fetch(int64_t index) {
    if (where_[index] != kFrame) return;
    const Cell& cell = routine_.cells[index];
    std::array<Tensor, 2>& spares = slots_[index].spares;
    registers_[index] = Tensor();
    if (!spares[0].RefCountIsOne()) std::swap(spares[0], spares[1]);
    if (!spares[0].RefCountIsOne()) spares[0] = Tensor(allocator_, Dtype(cell), tensorflow::TensorShape(cell.shape));
    Copy</*to_frame=*/false>(cell, registers_[index] = spares[0]);
    where_[index] = kBoth;
  }

  // Notes that a register is given another tensor.
  void Outdate(int64_t index) { where_[index] = kTensor; }

 private:
  using Code = void (*)(void* frame, int64_t instruction);
  enum Where : char { kTensor, kFrame, kBoth };
  struct alignas(64) Line {
    char bytes[64];
  };
  struct Slot {
    std::array<Tensor, 2> spares;
    tensorflow::core::RefCountPtr<tensorflow::Var> variable;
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

  static tensorflow::DataType Dtype(const Cell& cell) { return static_cast<tensorflow::DataType>(cell.dtype); }

  static bool Fits(const Cell& cell, const Tensor& x) {
    if (x.dtype() != cell.dtype || x.dims() != static_cast<int>(cell.shape.size())) return false;
    for (size_t axis = 0; axis < cell.shape.size(); ++axis) {
      if (x.dim_size(axis) != cell.shape[axis]) return false;
    }
    return true;
  }

  char* Start(const Cell& cell) { return reinterpret_cast<char*>(lines_.data()) + cell.offset; }
  void Point(const Cell& cell, const void* address) { std::memcpy(Start(cell), &address, sizeof address); }

  template <bool to_frame>
  void Copy(const Cell& cell, const Tensor& x) {
    const int itemsize = tensorflow::DataTypeSize(x.dtype());
    const auto copy = [&, frame = Start(cell), data = static_cast<char*>(x.data())](int64_t i, int64_t at, size_t n) {
      to_frame ? std::memcpy(frame + at * n, data + i * n, n) : std::memcpy(data + i * n, frame + at * n, n);
    };
    if (cell.positions.empty()) return copy(0, 0, x.NumElements() * itemsize);
    for (size_t i = 0; i < cell.positions.size(); ++i) {
      itemsize == 4 ? copy(i, cell.positions[i], 4) : copy(i, cell.positions[i], itemsize);
    }
  }

  bool Enter(int64_t index, const Entry& entry) {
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
      Copy</*to_frame=*/true>(cell, x);
    } else {
      if (changes && !x.RefCountIsOne()) x = tensorflow::tensor::DeepCopy(x);
      Point(cell, x.data());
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
  std::vector<Line> lines_;
  std::vector<Where> where_;
  std::vector<Slot> slots_;
  std::vector<Lock> locks_;
};

}  // namespace ipu
