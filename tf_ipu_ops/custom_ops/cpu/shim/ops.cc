// The TensorFlow ops that carry a plan.
#include <algorithm>

#include "launch.h"
#include "tensorflow/core/common_runtime/executor.h"
#include "tensorflow/core/common_runtime/graph_constructor.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/function.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/public/version.h"

namespace ipu {
namespace {

using namespace tensorflow;

class PlannedOp : public OpKernel {
 public:
  explicit PlannedOp(OpKernelConstruction* construction) : OpKernel(construction) {
    std::string sealed;
    OP_REQUIRES_OK(construction, construction->GetAttr("kernel", &sealed));
    OP_REQUIRES_OK(construction, ParsePlan(sealed, &plan_));
    bool fits = static_cast<size_t>(num_inputs()) == plan_.inputs.size() + plan_.variables.size() &&
                static_cast<size_t>(num_outputs()) == plan_.outputs.size();
    for (int i = 0; fits && i < num_outputs(); ++i) fits = output_type(i) == plan_.outputs[i].dtype;
    for (int i = plan_.inputs.size(); fits && i < num_inputs(); ++i) fits = input_type(i) == DT_RESOURCE;
    OP_REQUIRES(construction, fits, absl::InvalidArgumentError("The `kernel` attribute was made for other operands."));
  }

 protected:
  Plan plan_;
};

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

    Launch launch(plan_, context, {});
    bool accepted = plan_.variables.empty() && launch.Bind() &&
                    launch.Shape(plan_.outputs[0].shape).num_elements() == shape.num_elements();
    if (accepted) OP_REQUIRES_OK(context, launch.Run(&accepted));
    OP_REQUIRES(context, accepted, absl::InvalidArgumentError("The operands do not fit the `kernel` attribute."));
    context->set_output(0, launch.View(plan_.outputs[0].slot, shape));
  }
};

// Holds a kernel's variables while it runs, locked in address order as TensorFlow's own ops lock them.
class LockedVariables {
 public:
  // Returns false if one is missing, uninitialized, or the same as another that is assigned.
  bool Lock(OpKernelContext* context, const Plan& plan) TF_NO_THREAD_SAFETY_ANALYSIS {
    for (size_t i = 0; i < plan.variables.size(); ++i) {
      const Tensor& handle = context->input(plan.inputs.size() + i);
      if (handle.NumElements() != 1) return false;
      if (!LookupResource(context, handle.flat<ResourceHandle>()(0), &held_.emplace_back()).ok()) return false;
      order_.emplace_back(held_.back().get(), plan.assigned[i] >= 0);
      tensors.push_back(held_.back()->tensor());
    }
    std::sort(order_.begin(), order_.end());
    for (size_t i = 1; i < order_.size(); ++i) {
      if (order_[i].first == order_[i - 1].first && order_[i].second) return false;
    }
    order_.erase(std::unique(order_.begin(), order_.end()), order_.end());
    for (auto [variable, assigned] : order_) assigned ? variable->mu()->lock() : variable->mu()->lock_shared();
    locked_ = true;
    for (const auto& variable : held_) sparse.push_back(variable->copy_on_read_mode.load());
    return std::all_of(held_.begin(), held_.end(), [](const auto& variable) { return variable->is_initialized; });
  }

  ~LockedVariables() TF_NO_THREAD_SAFETY_ANALYSIS {
    if (!locked_) return;
    for (auto [variable, assigned] : order_) assigned ? variable->mu()->unlock() : variable->mu()->unlock_shared();
  }

  std::vector<Tensor*> tensors;
  absl::InlinedVector<bool, 16> sparse;

 private:
  std::vector<core::RefCountPtr<Var>> held_;
  std::vector<std::pair<Var*, bool>> order_;
  bool locked_ = false;
};

std::atomic<int64_t> fallback_runs{0};

// A region of a graph. Arguments that the plan was not made for go to the nodes that it replaced,
// which give TensorFlow's own result, or its own error under the user's node name.
class RegionOp : public PlannedOp {
 public:
  using PlannedOp::PlannedOp;

  void Compute(OpKernelContext* context) override {
    bool accepted = false;
    OP_REQUIRES_OK(context, RunPlan(context, &accepted));
    if (!accepted) OP_REQUIRES_OK(context, RunOriginal(context));
  }

 private:
  absl::Status RunPlan(OpKernelContext* context, bool* accepted) {
    LockedVariables variables;
    if (!variables.Lock(context, plan_)) return absl::OkStatus();
    Launch launch(plan_, context, variables.tensors, variables.sparse);
    if (launch.Bind()) TF_RETURN_IF_ERROR(launch.Run(accepted));
    if (!*accepted) return absl::OkStatus();
    for (size_t i = 0; i < plan_.assigned.size(); ++i) {
      Tensor& variable = *variables.tensors[i];
      if (plan_.assigned[i] >= 0) variable = launch.View(plan_.assigned[i], variable.shape());
    }
    for (int i = 0; i < num_outputs(); ++i) {
      context->set_output(i, launch.View(plan_.outputs[i].slot, launch.Shape(plan_.outputs[i].shape)));
    }
    return absl::OkStatus();
  }

  absl::Status RunOriginal(OpKernelContext* context) {
    ++fallback_runs;
    TF_RETURN_IF_ERROR(BuildOriginal(context));
    std::vector<Tensor> arguments, results;
    for (int i = 0; i < num_inputs(); ++i) arguments.push_back(context->input(i));
    FunctionCallFrame frame(input_types(), output_types());
    TF_RETURN_IF_ERROR(frame.SetArgs(arguments));
    Executor::Args args;
    args.step_id = context->step_id();
    args.step_container = context->step_container();
    args.call_frame = &frame;
    args.runner = [](Executor::Args::Closure closure) { closure(); };
    args.run_all_kernels_inline = true;
    TF_RETURN_IF_ERROR(original_->Run(args));
    TF_RETURN_IF_ERROR(frame.ConsumeRetvals(&results, false));
    for (int i = 0; i < num_outputs(); ++i) context->set_output(i, std::move(results[i]));
    return absl::OkStatus();
  }

  absl::Status BuildOriginal(OpKernelContext* context) {
    mutex_lock lock(building_);
    if (original_) return absl::OkStatus();
    GraphDef nodes;
    if (!nodes.ParseFromString(GetNodeAttrString(def(), "original"))) {
      return absl::InvalidArgumentError("The `original` attribute is not a graph.");
    }
    Graph graph(OpRegistry::Global());
    GraphConstructorOptions options;
    options.allow_internal_ops = true;
    TF_RETURN_IF_ERROR(ConvertGraphDefToGraph(options, std::move(nodes), &graph));
    LocalExecutorParams params;
    params.device = static_cast<Device*>(context->device()->UnderlyingDevice());
    params.create_kernel = [device = params.device](const auto& properties, OpKernel** kernel) {
      return CreateNonCachedKernel(device, nullptr, properties, TF_GRAPH_DEF_VERSION, kernel);
    };
    params.delete_kernel = DeleteNonCachedKernel;
    Executor* executor;
    TF_RETURN_IF_ERROR(NewLocalExecutor(params, graph, &executor));
    original_.reset(executor);
    return absl::OkStatus();
  }

  mutex building_;
  std::unique_ptr<Executor> original_;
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
      .SetShapeFn(DeclaredShapes)

REGISTER_REGION_OP("IpuKernel");
REGISTER_REGION_OP("IpuStatefulKernel").SetIsStateful();

}  // namespace
}  // namespace ipu

extern "C" __attribute__((visibility("default"))) int64_t ipu_fallback_runs() { return ipu::fallback_runs; }
