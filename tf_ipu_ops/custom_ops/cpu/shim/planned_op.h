// The base of the ops that carry a plan.
#pragma once

#include "plan.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace ipu {

class PlannedOp : public tensorflow::OpKernel {
 public:
  explicit PlannedOp(tensorflow::OpKernelConstruction* construction) : tensorflow::OpKernel(construction) {
    std::string sealed;
    OP_REQUIRES_OK(construction, construction->GetAttr("kernel", &sealed));
    OP_REQUIRES_OK(construction, ParsePlan(sealed, shared_plan_.get()));
    bool fits = static_cast<size_t>(num_inputs()) == plan_.inputs.size() + plan_.variables.size() &&
                static_cast<size_t>(num_outputs()) == plan_.outputs.size();
    for (int i = 0; fits && i < num_outputs(); ++i) fits = output_type(i) == plan_.outputs[i].dtype;
    for (int i = plan_.inputs.size(); fits && i < num_inputs(); ++i) fits = input_type(i) == tensorflow::DT_RESOURCE;
    OP_REQUIRES(construction, fits, absl::InvalidArgumentError("The `kernel` attribute was made for other operands."));
  }

  const Plan& plan() const { return plan_; }

 protected:
  const std::shared_ptr<Plan> shared_plan_ = std::make_shared<Plan>();
  const Plan& plan_ = *shared_plan_;
};

}  // namespace ipu
