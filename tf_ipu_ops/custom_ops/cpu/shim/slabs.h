// Memory for the tensors that a loop makes in every iteration and keeps, as it does for its gradient.
#pragma once

#include <algorithm>
#include <atomic>
#include <new>

#include "tensorflow/core/framework/allocation_description.pb.h"
#include "tensorflow/core/framework/tensor.h"

namespace ipu {

// Cuts tensors of one size from ever larger blocks. A block is freed with the last of its tensors, on any thread.
class Slabs {
 public:
  Slabs() = default;
  Slabs(const Slabs&) = delete;
  ~Slabs() {
    if (left_) block_->Release(left_);
  }

  // Uninitialized if there is no memory.
  tensorflow::Tensor Next(tensorflow::Allocator* allocator, tensorflow::DataType dtype,
                          const tensorflow::TensorShape& shape) {
    const int64_t bytes = shape.num_elements() * tensorflow::DataTypeSize(dtype);
    const int64_t pitch = kHeader + (bytes + kLine - 1) / kLine * kLine;
    if (!left_) {
      const int64_t count = std::min(made_ / 4, kMostBytes / pitch);
      void* memory = count > 1 ? allocator->AllocateRaw(kLine, kLine + count * pitch) : nullptr;
      if (!memory) return ++made_, tensorflow::Tensor(allocator, dtype, shape);
      block_ = new (memory) Block{allocator, {left_ = count}};
      next_ = static_cast<char*>(memory) + kLine;
    }
    ++made_, --left_;
    char* start = std::exchange(next_, next_ + pitch);
    return {dtype, shape, tensorflow::core::RefCountPtr<tensorflow::TensorBuffer>(::new (start) Piece(start, bytes, block_))};
  }

 private:
  static constexpr int64_t kLine = tensorflow::Allocator::kAllocatorAlignment, kHeader = kLine, kMostBytes = 120 << 10;

  struct Block {
    tensorflow::Allocator* allocator;
    std::atomic<int64_t> unreleased;

    void Release(int64_t count) {
      if (unreleased.fetch_sub(count, std::memory_order_acq_rel) == count) allocator->DeallocateRaw(this);
    }
  };

  // It lies before its elements. The header's last word has its block, which must outlive its destructor.
  class Piece : public tensorflow::TensorBuffer {
   public:
    Piece(char* start, size_t bytes, Block* block) : TensorBuffer(start + kHeader), bytes_(bytes) { Home(start) = block; }
    static void operator delete(void* start) { Home(start)->Release(1); }

    size_t size() const override { return bytes_; }
    TensorBuffer* root_buffer() override { return this; }
    void FillAllocationDescription(tensorflow::AllocationDescription* description) const override {
      description->set_requested_bytes(bytes_);
    }

   private:
    static Block*& Home(void* start) { return reinterpret_cast<Block**>(static_cast<char*>(start) + kHeader)[-1]; }

    size_t bytes_;
  };
  static_assert(sizeof(Piece) + sizeof(Block*) <= kHeader && sizeof(Block) <= kLine);

  Block* block_ = nullptr;
  char* next_ = nullptr;
  int64_t made_ = 0, left_ = 0;
};

}  // namespace ipu
