// One run of a plan: binds its sizes, finds its memory, and calls its generated code block by block.
#pragma once

#include "plan.h"
#include "team.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace ipu {

class Launch {
 public:
  // `variables` are the tensors of the plan's variables, which the caller has locked.
  Launch(const Plan& plan, tensorflow::OpKernelContext* context, absl::Span<tensorflow::Tensor* const> variables);

  // Whether the arguments are of the types, shapes and values that the plan was made for.
  bool Bind();

  // Sets `*accepted` to false, having changed no argument, if one of the plan's checks fails.
  absl::Status Run(bool* accepted);

  tensorflow::Tensor View(int64_t slot, const tensorflow::TensorShape& shape) const;
  tensorflow::TensorShape Shape(const std::vector<Size>& sizes) const;

 private:
  const tensorflow::Tensor& Argument(size_t index) const;
  absl::Status Allocate(int64_t slot);
  int64_t Chunks(const Phase& phase) const;
  absl::Status RunPhase(const Phase& phase, Team& team);

  const Plan& plan_;
  tensorflow::OpKernelContext* const context_;
  const absl::Span<tensorflow::Tensor* const> variables_;
  absl::InlinedVector<int64_t, 8> symbols_;
  absl::InlinedVector<char*, 8> bases_;
  absl::InlinedVector<tensorflow::Tensor, 4> tensors_;
};

}  // namespace ipu
