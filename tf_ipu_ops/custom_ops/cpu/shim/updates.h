// Updates a part of a tensor in place, such as a cache of keys. TensorFlow's kernels would copy all of it.
#pragma once

#include <algorithm>
#include <cstring>

#include "plan.h"
#include "tensorflow/core/framework/tensor.h"
#include "tensorflow/core/framework/tensor_util.h"

namespace ipu {

class UpdateShortcut {
 public:
  using Tensor = tensorflow::Tensor;

  explicit UpdateShortcut(const std::string& op)
      : is_scatter_(op == "TensorScatterUpdate"), is_slice_(op == "XlaDynamicUpdateSlice") {}

  // False, with nothing changed, for operands that are invalid or unusual. Those are for TensorFlow's kernel.
  bool Run(const Instruction& instruction, Tensor* registers) const {
    if (!is_scatter_ && !is_slice_) return false;
    const auto input = [&](int i) -> Tensor& { return registers[instruction.inputs[i]]; };
    const Tensor &whole = input(0), &indices = input(is_scatter_ ? 1 : 2), &part = input(is_scatter_ ? 2 : 1);
    const bool has_indices = indices.dtype() == tensorflow::DT_INT32 || indices.dtype() == tensorflow::DT_INT64;
    if (!has_indices || !tensorflow::DataTypeCanUseMemcpy(whole.dtype()) || !part.NumElements()) return false;
    const int64_t itemsize = tensorflow::DataTypeSize(whole.dtype());
    Starts starts;
    if (!itemsize || !(is_scatter_ ? Scattered : Sliced)(whole, indices, part, &starts)) return false;

    Tensor result = instruction.takes[0] && whole.RefCountIsOne() ? std::move(input(0)) : tensorflow::tensor::DeepCopy(whole);
    const int64_t bytes = part.NumElements() / starts.size() * itemsize;
    const char* source = static_cast<const char*>(part.data());
    for (int64_t start : starts) {
      std::memcpy(static_cast<char*>(result.data()) + start * itemsize, std::exchange(source, source + bytes), bytes);
    }
    for (size_t i = 0; i < instruction.inputs.size(); ++i) {
      if (instruction.takes[i]) input(i) = Tensor();
    }
    registers[instruction.outputs[0]] = std::move(result);
    return true;
  }

 private:
  using Starts = absl::InlinedVector<int64_t, 8>;  // The part is cut into as many equal runs, and they go here.

  // TensorFlow shares a larger scatter among threads, and has no code for deeper indices.
  static constexpr int64_t kMostRuns = 1024, kDeepest = 7;

  static int64_t Index(const Tensor& indices, int64_t i) {
    const void* data = indices.data();
    return indices.dtype() == tensorflow::DT_INT32 ? static_cast<const int32_t*>(data)[i]
                                                   : static_cast<const int64_t*>(data)[i];
  }

  static bool Scattered(const Tensor& whole, const Tensor& indices, const Tensor& part, Starts* starts) {
    if (indices.dims() != 2) return false;
    const int64_t count = indices.dim_size(0), depth = indices.dim_size(1);
    if (depth < 1 || depth > std::min<int64_t>(whole.dims(), kDeepest) || count > kMostRuns) return false;
    if (part.dims() != 1 + whole.dims() - depth || part.dim_size(0) != count) return false;
    for (int axis = depth; axis < whole.dims(); ++axis) {
      if (part.dim_size(axis - depth + 1) != whole.dim_size(axis)) return false;
    }
    for (int64_t row = 0; row < count; ++row) {
      int64_t start = 0;
      for (int axis = 0; axis < depth; ++axis) {
        const int64_t index = Index(indices, row * depth + axis);
        if (index < 0 || index >= whole.dim_size(axis)) return false;
        start = start * whole.dim_size(axis) + index;
      }
      starts->push_back(start * (part.NumElements() / count));
    }
    return true;
  }

  // XLA moves a part that would stick out back inside.
  static bool Sliced(const Tensor& whole, const Tensor& indices, const Tensor& part, Starts* starts) {
    if (indices.dims() != 1 || indices.dim_size(0) != whole.dims() || part.dims() != whole.dims()) return false;
    int last = 0;  // A run starts along this axis, and takes all of the later ones.
    for (int axis = 0; axis < whole.dims(); ++axis) {
      if (part.dim_size(axis) > whole.dim_size(axis)) return false;
      if (part.dim_size(axis) < whole.dim_size(axis)) last = axis;
    }
    *starts = {0};
    for (int axis = 0; axis < whole.dims(); ++axis) {
      const int64_t size = whole.dim_size(axis), length = part.dim_size(axis);
      const int64_t first = std::clamp<int64_t>(Index(indices, axis), 0, size - length);
      Starts finer;
      for (int64_t start : *starts) {
        for (int64_t i = 0; i < (axis < last ? length : 1); ++i) finer.push_back(start * size + first + i);
      }
      *starts = std::move(finer);
    }
    return true;
  }

  bool is_scatter_, is_slice_;
};

}  // namespace ipu
