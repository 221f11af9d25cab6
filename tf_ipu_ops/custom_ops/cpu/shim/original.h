// The nodes that a kernel replaced, prepared and run as TensorFlow prepares and runs a function.
#pragma once

#include <memory>
#include <mutex>

#include "tensorflow/core/common_runtime/executor.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace ipu {

class Original {
 public:
  // Grappler's rewrites can change a result by more than rounding. Without them, ops give what they do eagerly.
  enum class Grappler { kAsConfigured, kOff };

  explicit Original(Grappler grappler) : grappler_(grappler) {}

  // Runs the `original` attribute of the context's op on its inputs, which it may take over, and sets its outputs.
  absl::Status Run(tensorflow::OpKernelContext* context);

 private:
  absl::Status Build(tensorflow::OpKernelContext* context);

  const Grappler grappler_;
  std::mutex building_;
  std::unique_ptr<tensorflow::Executor> executor_;
};

}  // namespace ipu
