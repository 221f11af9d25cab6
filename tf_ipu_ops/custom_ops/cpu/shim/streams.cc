// The state of a stateful random op, kept where a routine's machine code can advance it as TensorFlow's kernel would.
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/random.h"

namespace ipu {
namespace {

using namespace tensorflow;

// Always gives the same tensor: Philox's key, and the two halves of its counter.
class StreamOp : public OpKernel {
 public:
  explicit StreamOp(OpKernelConstruction* construction) : OpKernel(construction) {
    int64_t first, second;
    OP_REQUIRES_OK(construction, construction->GetAttr("seed", &first));
    OP_REQUIRES_OK(construction, construction->GetAttr("seed2", &second));
    if (!first && !second) first = random::New64(), second = random::New64();
    state_.vec<uint64_t>().setValues({static_cast<uint64_t>(first), 0, static_cast<uint64_t>(second)});
  }

  void Compute(OpKernelContext* context) override { context->set_output(0, state_); }

 private:
  Tensor state_{DT_UINT64, {3}};
};

// Gives the key, the counter and the algorithm for a stateless op, and advances the stream by `count`.
class DrawOp : public OpKernel {
 public:
  explicit DrawOp(OpKernelConstruction* construction) : OpKernel(construction) {
    OP_REQUIRES_OK(construction, construction->GetAttr("count", &count_));
  }

  void Compute(OpKernelContext* context) override {
    constexpr int32_t kPhilox = 1;
    OP_REQUIRES(context, context->input(0).NumElements() == 3, absl::InvalidArgumentError("It is given no stream."));
    auto* state = static_cast<uint64_t*>(context->input(0).data());
    Tensor key(DT_UINT64, {1}), counter(DT_UINT64, {2});
    key.vec<uint64_t>()(0) = state[0];
    counter.vec<uint64_t>().setValues({__atomic_fetch_add(state + 1, count_, __ATOMIC_RELAXED), state[2]});
    context->set_output(0, key);
    context->set_output(1, counter);
    context->set_output(2, Tensor(kPhilox));
  }

 private:
  int64_t count_;
};

REGISTER_OP("IpuStream")
    .Output("stream: uint64")
    .Attr("seed: int")
    .Attr("seed2: int")
    .SetIsStateful()
    .SetShapeFn(shape_inference::UnknownShape);
REGISTER_KERNEL_BUILDER(Name("IpuStream").Device(DEVICE_CPU), StreamOp);

REGISTER_OP("IpuDraw")
    .Input("stream: uint64")
    .Output("key: uint64")
    .Output("counter: uint64")
    .Output("algorithm: int32")
    .Attr("count: int")
    .SetIsStateful()
    .SetShapeFn(shape_inference::UnknownShape);
REGISTER_KERNEL_BUILDER(Name("IpuDraw").Device(DEVICE_CPU), DrawOp);

}  // namespace
}  // namespace ipu
