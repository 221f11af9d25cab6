// A tensor list whose elements lie in one tensor. Only routines see one: other ops are given a `TensorList`.
#pragma once

#include <cstring>

#include "tensorflow/core/framework/tensor.h"
#include "tensorflow/core/framework/variant.h"
#include "tensorflow/core/kernels/tensor_list.h"

namespace ipu {

// Copies share their memory until one of them is to change. An element that was never set holds zeros.
class PackedList {
 public:
  using Tensor = tensorflow::Tensor;
  using TensorList = tensorflow::TensorList;
  using Allocator = tensorflow::Allocator;

  // All that generated code knows of it.
  struct Header {
    char *data = nullptr, *is_set = nullptr;
    int64_t count = 0, capacity = 0;
  } header;

  tensorflow::DataType dtype = tensorflow::DT_INVALID;
  tensorflow::PartialTensorShape declared_shape;
  int most_elements = -1;

  template <class List>
  static List* In(const Tensor& handle) {
    const bool is_variant = handle.dtype() == tensorflow::DT_VARIANT && !handle.dims();
    return is_variant ? static_cast<tensorflow::Variant*>(handle.data())->get<List>() : nullptr;
  }

  template <class List>
  static Tensor Handle(List list) {
    Tensor handle(tensorflow::DT_VARIANT, {});
    *static_cast<tensorflow::Variant*>(handle.data()) = std::move(list);
    return handle;
  }

  // Until this or `Pack`, it has no memory, and none of its elements is set.
  bool Share(const Tensor& rows, Allocator* allocator) {
    shape_ = rows.shape();
    shape_.RemoveDim(0);
    header.count = rows.dim_size(0);
    if (!Adopt(rows, Tensor(allocator, tensorflow::DT_BOOL, {header.count}))) return false;
    std::memset(header.is_set, 1, header.count);
    return true;
  }

  bool has_memory() const { return bytes_ > 0; }
  const tensorflow::TensorShape& shape() const { return shape_; }
  int64_t element_bytes() const { return bytes_; }
  char* Address(int64_t index) const { return header.data + index * bytes_; }
  Tensor Stacked() const { return rows_.Slice(0, header.count); }

  // A view if it is large, and as aligned as TensorFlow needs.
  Tensor Element(int64_t index, Allocator* allocator) const {
    if (bytes_ > kMostCopiedBytes && bytes_ % Allocator::kAllocatorAlignment == 0) return rows_.SubSlice(index);
    Tensor element(allocator, dtype, shape_);
    if (element.IsInitialized()) std::memcpy(element.data(), Address(index), bytes_);
    return element;
  }

  // The list in `handle`, which nothing else sees any longer, with room for `count` elements. Null without memory.
  static PackedList* Own(Tensor& handle, int64_t count, Allocator* allocator) {
    if (!handle.RefCountIsOne()) handle = Handle(*In<PackedList>(handle));
    PackedList* list = In<PackedList>(handle);
    const bool has_room = count <= list->flags_.NumElements();
    if (has_room && list->rows_.RefCountIsOne() && list->flags_.RefCountIsOne()) return list;
    return list->Reallocate(has_room ? list->flags_.NumElements() : 2 * count, allocator) ? list : nullptr;
  }

  // Puts a packed list of such elements in `handle`. Null, with nothing changed, if its list has or wants others.
  static PackedList* Pack(Tensor& handle, tensorflow::DataType dtype, const tensorflow::TensorShape& shape,
                          Allocator* allocator) {
    PackedList list;
    const TensorList* stock = In<TensorList>(handle);
    if (PackedList* packed = In<PackedList>(handle)) {
      if (packed->has_memory()) return packed->dtype == dtype && packed->shape_ == shape ? packed : nullptr;
      list = *packed;
    } else if (stock) {
      list.dtype = stock->element_dtype, list.declared_shape = stock->element_shape;
      list.most_elements = stock->max_num_elements, list.header.count = stock->tensors().size();
    }
    list.shape_ = shape;
    if (list.dtype != dtype || !list.declared_shape.IsCompatibleWith(shape)) return nullptr;
    if (!list.Reallocate(list.header.count ? list.header.count : kFirstCapacity, allocator)) return nullptr;
    for (int64_t i = 0; stock && i < list.header.count; ++i) {
      const Tensor& element = stock->tensors()[i];
      if (element.dtype() == tensorflow::DT_INVALID) continue;
      if (element.dtype() != dtype || element.shape() != shape) return nullptr;
      std::memcpy(list.Address(i), element.data(), list.bytes_);
      list.header.is_set[i] = 1;
    }
    return In<PackedList>(handle = Handle(std::move(list)));
  }

  // False if `handle` holds no packed list.
  static bool Unpack(Tensor& handle, Allocator* allocator) {
    const PackedList* packed = In<PackedList>(handle);
    if (!packed) return false;
    TensorList list;
    list.element_dtype = packed->dtype, list.element_shape = packed->declared_shape;
    list.max_num_elements = packed->most_elements;
    list.tensors().resize(packed->header.count, Tensor(tensorflow::DT_INVALID));
    for (int64_t i = 0; packed->has_memory() && i < packed->header.count; ++i) {
      if (packed->header.is_set[i]) list.tensors()[i] = packed->Element(i, allocator);
    }
    handle = Handle(std::move(list));
    return true;
  }

  // A variant needs these. No graph that holds a routine is stored or leaves its process.
  std::string TypeName() const { return "ipu::PackedList"; }
  void Encode(tensorflow::VariantTensorData*) const {}
  bool Decode(const tensorflow::VariantTensorData&) { return false; }

  // Larger elements are only ever read from a packed list, as their views would make it copy itself to change.
  static constexpr int64_t kMostCopiedBytes = 2048;

 private:
  static constexpr int64_t kFirstCapacity = 64;

  bool Adopt(Tensor rows, Tensor flags) {
    if (!rows.IsInitialized() || !flags.IsInitialized()) return false;
    rows_ = std::move(rows), flags_ = std::move(flags);
    bytes_ = shape_.num_elements() * tensorflow::DataTypeSize(dtype);
    header.data = static_cast<char*>(rows_.data()), header.is_set = static_cast<char*>(flags_.data());
    header.capacity = std::min<uint64_t>(flags_.NumElements(), static_cast<int64_t>(most_elements));
    return true;
  }

  bool Reallocate(int64_t capacity, Allocator* allocator) {
    const PackedList old = *this;
    tensorflow::TensorShape whole = shape_;
    if (!whole.InsertDimWithStatus(0, capacity).ok()) return false;
    if (!Adopt(Tensor(allocator, dtype, whole), Tensor(allocator, tensorflow::DT_BOOL, {capacity}))) return false;
    const int64_t kept = old.has_memory() ? header.count : 0;
    std::fill_n(std::copy_n(old.header.data, kept * bytes_, header.data), (header.count - kept) * bytes_, 0);
    std::fill_n(std::copy_n(old.header.is_set, kept, header.is_set), header.count - kept, 0);
    return true;
  }

  tensorflow::TensorShape shape_;
  int64_t bytes_ = 0;
  Tensor rows_, flags_;
};

}  // namespace ipu
