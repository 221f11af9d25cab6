// The common cases of the tensor list ops, without the cost of calling a kernel or of unpacking a list.
#pragma once

#include <optional>

#include "packed_list.h"
#include "plan.h"
#include "tensorflow/core/framework/node_def_util.h"

namespace ipu {

class ListShortcut {
 public:
  using Tensor = tensorflow::Tensor;
  using Allocator = tensorflow::Allocator;
  using PartialShape = tensorflow::PartialTensorShape;

  explicit ListShortcut(const tensorflow::NodeDef& node) {
    static constexpr const char* kOps[] = {
        "TensorListGetItem", "TensorListSetItem",      "TensorListPushBack", "TensorListPopBack",   "TensorListStack",
        "TensorListLength",  "TensorListElementShape", "ZerosLike",          "TensorListFromTensor", "TensorListReserve"};
    kind_ = static_cast<Kind>(std::find(std::begin(kOps), std::end(kOps), node.op()) - std::begin(kOps));
    tensorflow::TryGetNodeAttr(node, kind_ == kShape ? "shape_type" : "element_dtype", &dtype_);
    tensorflow::TryGetNodeAttr(node, "num_elements", &stacked_count_);
    tensorflow::TryGetNodeAttr(node, "resize_if_index_out_of_bounds", &grows_);
  }

  // False, with no value changed, in all other cases. Those are for TensorFlow's kernel, as are all errors.
  bool Run(const Instruction& instruction, Tensor* registers, Allocator* allocator) const {
    if (kind_ == kNone) return false;
    const Operands x{instruction, registers, allocator};
    Tensor result;  // The first, which may share the first operand's register.
    bool is_done;
    if (kind_ == kFromTensor || kind_ == kReserve) {
      is_done = Make(x, &result);
    } else if (auto* list = PackedList::In<tensorflow::TensorList>(x[0])) {
      is_done = kind_ <= kPop && OnList(x, *list, &result);
    } else {
      const PackedList* packed = PackedList::In<PackedList>(x[0]);
      is_done = packed && (kind_ <= kPop ? OnPacked(x, *packed, &result) : OnWhole(x, *packed, &result));
    }
    if (!is_done) return false;
    for (size_t i = 0; i < instruction.inputs.size(); ++i) {
      if (instruction.takes[i]) x[i] = Tensor();
    }
    registers[instruction.outputs[0]] = std::move(result);
    return true;
  }

 private:
  enum Kind { kGet, kSet, kPush, kPop, kStack, kLength, kShape, kZeros, kFromTensor, kReserve, kNone };

  struct Operands {
    const Instruction& instruction;
    Tensor* registers;
    Allocator* allocator;

    Tensor& operator[](int i) const { return registers[instruction.inputs[i]]; }
    Tensor& last() const { return registers[instruction.inputs.back()]; }
    Tensor& popped() const { return registers[instruction.outputs[1]]; }
    int64_t Number(int i) const { return (*this)[i].dims() ? -1 : *static_cast<const int32_t*>((*this)[i].data()); }
  };

  static std::optional<PartialShape> ShapeIn(const Tensor& x) {
    if (x.dtype() != tensorflow::DT_INT32 || x.dims() > 1) return std::nullopt;
    const auto* sizes = static_cast<const int32_t*>(x.data());
    PartialShape shape;
    const bool is_valid = x.dims() ? PartialShape::MakePartialShape(sizes, x.NumElements(), &shape).ok() : *sizes == -1;
    return is_valid ? std::optional(shape) : std::nullopt;
  }

  // The element that is read or written, or -1.
  int64_t Index(const Operands& x, int64_t count, int most) const {
    const int64_t index = kind_ == kPush ? count : kind_ == kPop ? count - 1 : x.Number(1);
    const bool may_append = (kind_ == kPush || grows_) && (most == -1 || count < most);
    return index < count + may_append ? index : -1;
  }

  bool OnList(const Operands& x, tensorflow::TensorList& list, Tensor* result) const {
    if (kind_ != kGet && !(x.instruction.takes[0] && x[0].RefCountIsOne() && list.RefCountIsOne())) return false;
    std::vector<Tensor>& items = list.tensors();
    const int64_t count = items.size(), index = Index(x, count, list.max_num_elements);
    if (list.element_dtype != dtype_ || index < 0) return false;
    if (kind_ == kSet || kind_ == kPush) {
      if (!list.element_shape.IsCompatibleWith(x.last().shape()) || PackedList::In<PackedList>(x.last())) return false;
      (index == count ? items.emplace_back() : items[index]) = x.last();
    } else if (items[index].dtype() != dtype_) {  // It was never set.
      return false;
    } else if (kind_ == kPop) {
      x.popped() = std::move(items.back());
      items.pop_back();
    }
    kind_ == kGet ? *result = items[index] : *result = std::move(x[0]);
    return true;
  }

  // Whether the shape that the op names fits, and with the list's own leaves no doubt about an unset element.
  static bool GivesZeros(const Operands& x, const PackedList& list) {
    const std::optional<PartialShape> named = ShapeIn(x.last());
    const bool is_any_set = std::memchr(list.header.is_set, 1, list.header.count);
    return named && named->IsCompatibleWith(list.shape()) &&
           (is_any_set || named->IsFullyDefined() || list.declared_shape.IsFullyDefined());
  }

  bool OnPacked(const Operands& x, const PackedList& list, Tensor* result) const {
    const int64_t count = list.header.count, index = Index(x, count, list.most_elements);
    if (!list.has_memory() || list.dtype != dtype_ || index < 0) return false;
    Tensor element;
    if (kind_ == kGet || kind_ == kPop) {
      if (!list.header.is_set[index] && (kind_ == kPop || !GivesZeros(x, list))) return false;
      element = list.Element(index, x.allocator);
      if (!element.IsInitialized()) return false;
      if (kind_ == kGet) return *result = std::move(element), true;
    } else if (x.last().shape() != list.shape()) {
      return false;
    }
    if (!x.instruction.takes[0] || list.element_bytes() > PackedList::kMostCopiedBytes) return false;
    PackedList* own = PackedList::Own(x[0], index + 1, x.allocator);
    if (!own) return false;
    if (kind_ == kPop) {
      x.popped() = std::move(element);
    } else {
      std::memcpy(own->Address(index), x.last().data(), own->element_bytes());
      own->header.is_set[index] = 1;
    }
    own->header.count = kind_ == kPop ? index : std::max(count, index + 1);
    *result = std::move(x[0]);
    return true;
  }

  bool OnWhole(const Operands& x, const PackedList& list, Tensor* result) const {
    const int64_t count = list.header.count, rank = list.declared_shape.dims();
    if (kind_ == kLength) return *result = Tensor(static_cast<int32_t>(count)), true;
    if (kind_ == kShape) {
      if (dtype_ != tensorflow::DT_INT32) return false;
      *result = rank < 0 ? Tensor(int32_t{-1}) : Tensor(dtype_, {rank});
      for (int i = 0; i < rank; ++i) static_cast<int32_t*>(result->data())[i] = list.declared_shape.dim_size(i);
      return true;
    }
    if (!list.has_memory()) return false;
    if (kind_ == kZeros) {
      *result = PackedList::Handle(list);
      PackedList* zeros = PackedList::Own(*result, count, x.allocator);
      return zeros && std::memset(zeros->header.data, 0, count * zeros->element_bytes());
    }
    if (list.dtype != dtype_ || !count || (stacked_count_ != -1 && stacked_count_ != count)) return false;
    return GivesZeros(x, list) && (*result = list.Stacked(), true);
  }

  bool Make(const Operands& x, Tensor* result) const {
    const std::optional<PartialShape> declared = ShapeIn(x[kind_ == kFromTensor]);
    if (!declared || !tensorflow::DataTypeCanUseMemcpy(dtype_) || !tensorflow::DataTypeSize(dtype_)) return false;
    PackedList list;
    list.dtype = dtype_, list.declared_shape = *declared;
    if (kind_ == kReserve) {
      if ((list.header.count = x.Number(1)) < 0) return false;
    } else if (!x[0].dims() || !x[0].NumElements() || !x[0].IsAligned() || !list.Share(x[0], x.allocator) ||
               !declared->IsCompatibleWith(list.shape())) {
      return false;
    }
    *result = PackedList::Handle(std::move(list));
    return true;
  }

  Kind kind_;
  tensorflow::DataType dtype_ = tensorflow::DT_INVALID;
  int64_t stacked_count_ = -1;
  bool grows_ = false;
};

}  // namespace ipu
