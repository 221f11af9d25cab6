// One run of a plan: binds its sizes, chooses a schedule, finds its memory, and runs its waves.
#pragma once

#include "plan.h"
#include "team.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace ipu {

class Launch {
 public:
  // `variables` are the tensors of the plan's variables, which the caller has locked. Those that are
  // `sparse` may be changed in place while others refer to them.
  Launch(const Plan& plan, tensorflow::OpKernelContext* context, absl::Span<tensorflow::Tensor* const> variables,
         absl::Span<const bool> sparse = {});

  // Whether the arguments are of the types, shapes and values that the plan was made for.
  bool Bind();

  // Sets `*accepted` to false, having changed no argument, if one of the plan's checks fails.
  absl::Status Run(bool* accepted);

  tensorflow::Tensor View(int64_t slot, const tensorflow::TensorShape& shape) const;
  tensorflow::TensorShape Shape(const std::vector<Size>& sizes) const;

 protected:
  Launch(const Plan& plan, tensorflow::OpKernelContext* context) : plan_(plan), context_(context) {}

  using Tensors = absl::InlinedVector<tensorflow::Tensor, 4>;
  using Arguments = absl::Span<const tensorflow::Tensor* const>;

  int64_t Value(const Size& size) const { return Evaluate(size, symbols_.data()); }
  bool HasForms() const;
  bool HasSizes() const;
  const Schedule& ChooseSchedule();
  void ReleaseOutdated() const;
  char* FixedBase(const Slot& slot, const tensorflow::Tensor& arena) const;
  void Define(const std::vector<Definition>& definitions);
  bool Holds(const std::vector<Size>& conditions) const;
  absl::Status Execute(const Schedule& schedule, Arguments arguments, Team& team, Tensors& tensors, bool* accepted);
  absl::Status Allocate(const Schedule& schedule, int64_t slot, Tensors& tensors);
  absl::Status Prepare(int64_t number, tensorflow::Tensor* result);
  tensorflow::thread::ThreadPool* Pool(const Schedule& schedule) const;

  const Plan& plan_;
  tensorflow::OpKernelContext* const context_;
  absl::Span<const bool> sparse_;
  absl::InlinedVector<const tensorflow::Tensor*, 8> arguments_;
  absl::InlinedVector<int64_t, 32> symbols_;
  Tensors tensors_;
};

}  // namespace ipu
