// Runs a function that is one kernel without TensorFlow's executor, and without being handed what it has captured.
//
// Python awaits a shortcut during one ordinary call, in which the kernel's op leaves it all that stays the same.
// Later calls are the eager op `IpuShortcut`, on the caller's thread.
#pragma once

#include "backoff.h"
#include "plan.h"
#include "tally.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace ipu {

// A kernel as its op and its shortcuts share it.
struct Region {
  std::shared_ptr<const Plan> plan;
  std::shared_ptr<Tally> tally;
  Backoff backoff;

  // The rest is given only if the kernel is all that a function does.
  std::string function;
  std::vector<int64_t> sources;  // For each input, the number of the function's argument, or -1 for a constant.
  std::vector<int64_t> results;  // For each of the function's results, the number of the kernel's output.
};

// `context` is that of a run of the region's op.
void OfferShortcut(const std::shared_ptr<Region>& region, tensorflow::OpKernelContext* context);

}  // namespace ipu
