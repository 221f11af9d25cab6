// One run of a plan: binds its sizes, chooses a schedule, finds its memory, and runs its waves.
#pragma once

#include "plan.h"
#include "team.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace ipu {

// Gives an op's inputs by their numbers.
struct Inputs {
  tensorflow::OpKernelContext* context;
  const tensorflow::Tensor& operator()(int number) const { return context->input(number); }
};

class Launch {
 public:
  using Input = absl::FunctionRef<const tensorflow::Tensor&(int)>;

  // `input` gives the plan's inputs. If the plan overwrites one, they must be those of `context`.
  // `variables` are the tensors of the plan's variables, which the caller has locked. Those that are
  // `sparse` may be changed in place while others refer to them.
  Launch(const Plan& plan, tensorflow::OpKernelContext* context, Input input,
         absl::Span<tensorflow::Tensor* const> variables = {}, absl::Span<const bool> sparse = {});

  // Whether the arguments are of the types, shapes and values that the plan was made for.
  bool Bind();

  // Sets `*accepted` to false, having changed no argument, if one of the plan's checks fails.
  // `is_alone` says that the kernel is a whole function.
  absl::Status Run(bool* accepted, bool is_alone = false);

  // After a run that was accepted, these give the variables their new values, and hand out the results.
  void Assign(absl::Span<tensorflow::Tensor* const> variables) const;
  tensorflow::Tensor Output(int64_t number) const;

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
  std::shared_ptr<const SizedSchedule> Recall();
  absl::Status Execute(const SizedSchedule& sized, Arguments arguments, Team& team, Tensors& tensors, bool* accepted);
  absl::Status Allocate(const SizedSchedule& sized, int64_t slot, Tensors& tensors);
  absl::Status Prepare(int64_t number, tensorflow::Tensor* result);
  tensorflow::thread::ThreadPool* Pool(const SizedSchedule& sized) const;

  const Plan& plan_;
  tensorflow::OpKernelContext* const context_;
  absl::Span<const bool> sparse_;
  absl::InlinedVector<const tensorflow::Tensor*, 8> arguments_;
  absl::InlinedVector<int64_t, 32> symbols_;
  Tensors tensors_;
};

}  // namespace ipu
