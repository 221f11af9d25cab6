// The TensorFlow ops that carry a plan.
#include <algorithm>
#include <optional>

#include "absl/algorithm/container.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "hook.h"
#include "launch.h"
#include "original.h"
#include "planned_op.h"
#include "shortcut.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "variables.h"

namespace ipu {
namespace {

using namespace tensorflow;

// One op of the table, called eagerly. Its result has the shape that its operands broadcast to.
class ElementwiseOp : public PlannedOp {
 public:
  using PlannedOp::PlannedOp;

  void Compute(OpKernelContext* context) override {
    int rank = 0;
    for (int i = 0; i < num_inputs(); ++i) rank = std::max(rank, context->input(i).dims());
    absl::InlinedVector<int64_t, 8> sizes(rank, 1);
    for (int i = 0; i < num_inputs(); ++i) {
      const Tensor& input = context->input(i);
      for (int axis = 0; axis < input.dims(); ++axis) {
        if (input.dim_size(axis) != 1) sizes[rank - input.dims() + axis] = input.dim_size(axis);
      }
    }
    TensorShape shape;
    OP_REQUIRES_OK(context, TensorShape::BuildTensorShape(sizes, &shape));
    if (shape.num_elements() == 0) return context->set_output(0, Tensor(output_type(0), shape));

    Launch launch(plan_, context, Inputs{context});
    bool accepted = plan_.variables.empty() && launch.Bind() &&
                    launch.Shape(plan_.outputs[0].shape).num_elements() == shape.num_elements();
    if (accepted) OP_REQUIRES_OK(context, launch.Run(&accepted));
    OP_REQUIRES(context, accepted, absl::InvalidArgumentError("The operands do not fit the `kernel` attribute."));
    context->set_output(0, launch.View(plan_.outputs[0].slot, shape));
  }
};

// [dtype, shape, values], where only the values of a few integers are given, as they may be sizes.
std::string TensorJson(const Tensor& tensor) {
  constexpr int64_t kMostValues = 64;
  std::vector<int64_t> values;
  for (int64_t i = 0; tensor.NumElements() <= kMostValues && i < tensor.NumElements(); ++i) {
    if (tensor.dtype() == DT_INT32) values.push_back(static_cast<const int32_t*>(tensor.data())[i]);
    if (tensor.dtype() == DT_INT64) values.push_back(static_cast<const int64_t*>(tensor.data())[i]);
  }
  return absl::StrCat("[", static_cast<int>(tensor.dtype()), ",[", absl::StrJoin(tensor.shape().dim_sizes(), ","),
                      "],[", absl::StrJoin(values, ","), "]]");
}

// A region of a graph. Arguments that the plan was not made for go to the nodes that it replaced,
// which give TensorFlow's own result, or its own error under the user's node name.
class RegionOp : public PlannedOp {
 public:
  explicit RegionOp(OpKernelConstruction* construction) : PlannedOp(construction) {
    region_->plan = shared_plan_;
    region_->tally = Tally::Of(def());
    OP_REQUIRES_OK(construction, construction->GetAttr("function", &region_->function));
    OP_REQUIRES_OK(construction, construction->GetAttr("sources", &region_->sources));
    OP_REQUIRES_OK(construction, construction->GetAttr("results", &region_->results));
    const auto is_output = [&](int64_t number) { return number >= 0 && number < num_outputs(); };
    const bool fits =
        static_cast<int>(region_->sources.size()) == num_inputs() && absl::c_all_of(region_->results, is_output);
    OP_REQUIRES(construction, fits || region_->function.empty(),
                absl::InvalidArgumentError("`sources` and `results` were made for other operands."));
  }

  void Compute(OpKernelContext* context) override {
    Refusal refusal;
    OP_REQUIRES_OK(context, RunPlan(context, &refusal));
    if (!refusal.cause) return OfferShortcut(region_, context);
    OP_REQUIRES_OK(context, FallBack(context, refusal));
  }

 private:
  struct Refusal {
    std::optional<Cause> cause;
    std::string arguments;  // As JSON, the first time that they are the cause.
  };

  absl::Status RunPlan(OpKernelContext* context, Refusal* refusal) {
    LockedVariables variables;
    if (!variables.Lock(context, plan_, Inputs{context})) {
      refusal->cause = Cause::kVariables;
      return absl::OkStatus();
    }
    Launch launch(plan_, context, Inputs{context}, variables.tensors, variables.sparse);
    if (!launch.Bind()) {
      refusal->cause = Cause::kArguments;
      if (!has_told_arguments_) refusal->arguments = ArgumentsJson(context, variables.tensors);
      return absl::OkStatus();
    }
    bool accepted = false;
    if (!region_->backoff.ShouldSkip()) TF_RETURN_IF_ERROR(launch.Run(&accepted));
    if (!accepted) {
      refusal->cause = Cause::kCheck;
      return absl::OkStatus();
    }
    region_->backoff.Succeed();
    launch.Assign(variables.tensors);
    for (int i = 0; i < num_outputs(); ++i) context->set_output(i, launch.Output(i));
    return absl::OkStatus();
  }

  std::string ArgumentsJson(OpKernelContext* context, absl::Span<Tensor* const> variables) const {
    std::vector<std::string> tensors;
    for (size_t i = 0; i < plan_.inputs.size(); ++i) tensors.push_back(TensorJson(context->input(i)));
    for (const Tensor* variable : variables) tensors.push_back(TensorJson(*variable));
    return absl::StrJoin(tensors, ",");
  }

  // Arguments that do not bind never run the plan, so they can have Grappler's rewrites. Those that skip it after
  // failed checks might have run it, and must get its result but for rounding.
  absl::Status FallBack(OpKernelContext* context, const Refusal& refusal) {
    const absl::Status status = (refusal.cause == Cause::kCheck ? faithful_ : rewritten_).Run(context);
    const Cause cause = status.ok() ? *refusal.cause : Cause::kError;
    const bool keeps_on = region_->tally->CountFallback(context->step_id(), name(), cause, [&] {
      return absl::StrCat("[", GetNodeAttrString(def(), "description"), ",[", refusal.arguments, "],\"",
                          absl::BytesToHexString(status.message()), "\"]");
    });
    if (cause == Cause::kArguments) has_told_arguments_ = true;
    if (cause == Cause::kCheck) region_->backoff.Fail();
    if (keeps_on) WarnOfFallbacks(region_->tally->ToJson());
    return status;
  }

  Original rewritten_{Original::Grappler::kAsConfigured}, faithful_{Original::Grappler::kOff};
  const std::shared_ptr<Region> region_ = std::make_shared<Region>();
  std::atomic<bool> has_told_arguments_{false};
};

absl::Status BroadcastShape(shape_inference::InferenceContext* context) {
  shape_inference::ShapeHandle shape = context->input(0);
  for (int i = 1; i < context->num_inputs(); ++i) {
    TF_RETURN_IF_ERROR(
        shape_inference::BroadcastBinaryOpOutputShapeFnHelper(context, shape, context->input(i), true, &shape));
  }
  context->set_output(0, shape);
  return absl::OkStatus();
}

absl::Status DeclaredShapes(shape_inference::InferenceContext* context) {
  std::vector<PartialTensorShape> shapes;
  TF_RETURN_IF_ERROR(context->GetAttr("shapes", &shapes));
  if (static_cast<int>(shapes.size()) != context->num_outputs()) {
    return absl::InvalidArgumentError("`shapes` must have one entry for each output.");
  }
  for (int i = 0; i < context->num_outputs(); ++i) {
    shape_inference::ShapeHandle shape;
    TF_RETURN_IF_ERROR(context->MakeShapeFromPartialTensorShape(shapes[i], &shape));
    context->set_output(i, shape);
  }
  return absl::OkStatus();
}

REGISTER_OP("IpuElementwise")
    .Input("inputs: N * T")
    .Output("output: T")
    .Attr("N: int >= 1")
    .Attr("T: realnumbertype")
    .Attr("kernel: string")
    .SetShapeFn(BroadcastShape);
REGISTER_KERNEL_BUILDER(Name("IpuElementwise").Device(DEVICE_CPU), ElementwiseOp);

#define REGISTER_REGION_OP(name)                                   \
  REGISTER_KERNEL_BUILDER(Name(name).Device(DEVICE_CPU), RegionOp); \
  REGISTER_OP(name)                                                \
      .Input("inputs: Tin")                                        \
      .Output("outputs: Tout")                                     \
      .Attr("Tin: list(type) >= 0")                                \
      .Attr("Tout: list(type) >= 0")                               \
      .Attr("shapes: list(shape) >= 0")                            \
      .Attr("kernel: string")                                      \
      .Attr("original: string")                                    \
      .Attr("description: string = 'null'")                        \
      .Attr("config: string = ''")                                 \
      .Attr("tally: int = 0")                                      \
      .Attr("function: string = ''")                               \
      .Attr("sources: list(int) = []")                             \
      .Attr("results: list(int) = []")                             \
      .SetShapeFn(DeclaredShapes)

// It is stateful whatever it holds, so that Grappler never runs a loop in order to fold it.
REGISTER_OP("IpuLoop")
    .Input("inputs: Tin")
    .Output("outputs: Tout")
    .Attr("Tin: list(type) >= 0")
    .Attr("Tout: list(type) >= 0")
    .Attr("shapes: list(shape) >= 0")
    .Attr("routine: string")
    .Attr("config: string = ''")
    .Attr("tally: int = 0")
    .SetIsStateful()
    .SetShapeFn(DeclaredShapes);

REGISTER_REGION_OP("IpuKernel");
REGISTER_REGION_OP("IpuStatefulKernel").SetIsStateful();

}  // namespace
}  // namespace ipu
