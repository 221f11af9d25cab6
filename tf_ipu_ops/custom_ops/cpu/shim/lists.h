// The common case of the tensor list ops that a loop runs in every iteration, without the cost of calling a kernel.
#pragma once

#include "plan.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/kernels/tensor_list.h"

namespace ipu {

class ListShortcut {
 public:
  using Tensor = tensorflow::Tensor;

  explicit ListShortcut(const tensorflow::NodeDef& node) {
    const std::string& op = node.op();
    kind_ = op == "TensorListGetItem" ? kGet : op == "TensorListSetItem" ? kSet : op == "TensorListPushBack" ? kPush
            : op == "TensorListPopBack" ? kPop : kNone;
    if (kind_ != kNone) dtype_ = node.attr().at("element_dtype").type();
  }

  // False, with nothing changed, in all other cases. Those are for TensorFlow's kernel, as are all errors.
  bool Run(const Instruction& instruction, Tensor* registers) const {
    if (kind_ == kNone) return false;
    const auto input = [&](int i) -> Tensor& { return registers[instruction.inputs[i]]; };
    const auto output = [&](int i) -> Tensor& { return registers[instruction.outputs[i]]; };
    Tensor& handle = input(0);
    if (handle.dims()) return false;
    auto* list = static_cast<tensorflow::Variant*>(handle.data())->get<tensorflow::TensorList>();
    if (!list || list->element_dtype != dtype_) return false;
    if (kind_ != kGet && !(instruction.takes[0] && handle.RefCountIsOne() && list->RefCountIsOne())) return false;
    std::vector<Tensor>& items = list->tensors();
    const int64_t count = items.size();
    int64_t index = kind_ == kPush ? count : count - 1;
    if (kind_ == kGet || kind_ == kSet) index = input(1).dims() ? -1 : *static_cast<const int32_t*>(input(1).data());
    const bool is_full = list->max_num_elements != -1 && count >= list->max_num_elements;
    if (kind_ == kPush ? is_full : index < 0 || index >= count) return false;
    if (kind_ == kGet || kind_ == kPop) {
      if (items[index].dtype() != dtype_) return false;  // It was never set.
      output(kind_ == kPop) = items[index];
      if (kind_ == kPop) items.pop_back();
    } else {
      const Tensor& item = input(kind_ == kSet ? 2 : 1);
      if (!list->element_shape.IsCompatibleWith(item.shape())) return false;
      (kind_ == kPush ? items.emplace_back() : items[index]) = item;
    }
    if (kind_ != kGet) output(0) = std::move(handle);
    for (size_t i = 0; i < instruction.inputs.size(); ++i) {
      if (instruction.takes[i]) input(i) = Tensor();
    }
    return true;
  }

 private:
  enum { kNone, kGet, kSet, kPush, kPop } kind_;
  tensorflow::DataType dtype_ = tensorflow::DT_INVALID;
};

}  // namespace ipu
