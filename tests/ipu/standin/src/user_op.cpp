// Graphcore's ops for stock TensorFlow 2.6, in one file because XLA's headers are slow to compile. XLA's CPU back end
// stands in for the IPU's. Like Graphcore's, IpuUserOp is stateful, has an XLA kernel and no other, and loads the
// library while XLA compiles.
#include "plugin.hpp"

#include "tensorflow/compiler/tf2xla/shape_util.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "tensorflow/compiler/tf2xla/xla_op_registry.h"
#include "tensorflow/compiler/xla/service/custom_call_target_registry.h"
#include "tensorflow/core/framework/common_shape_fns.h"

#include <deque>

namespace tensorflow {
namespace {

Status DeclaredShapes(shape_inference::InferenceContext *c) {
  std::vector<PartialTensorShape> shapes;
  TF_RETURN_IF_ERROR(c->GetAttr("output_shapes", &shapes));
  for (int i = 0; i < c->num_outputs(); ++i) {
    shape_inference::ShapeHandle shape;
    TF_RETURN_IF_ERROR(c->MakeShapeFromPartialTensorShape(shapes.at(i), &shape));
    c->set_output(i, shape);
  }
  return Status::OK();
}

REGISTER_OP("IpuUserOp")
    .Input("input: input_types")
    .Output("output: output_types")
    .Attr("input_types: list(type) >= 0")
    .Attr("output_types: list(type) >= 0")
    .Attr("output_shapes: list(shape) >= 0")
    .Attr("library_path: string")
    .Attr("op_name: string")
    .Attr("gp_path: string")
    .Attr("separate_gradients: bool")
    .Attr("gradient_size: int")
    .Attr("inputs_with_gradients: list(int) >= 0")
    .Attr("partial_derivative_index: int")
    .Attr("attributes: string = ''")
    .Attr("gradient_attributes: string = ''")
    .SetIsStateful()
    .SetShapeFn(DeclaredShapes);

// Operand 0 holds the address of the compiled op.
void RunUserOp(void *outputs, const void **operands) {
  plugin_run(*static_cast<void *const *>(operands[0]), operands + 1, static_cast<void **>(outputs));
}
XLA_CPU_REGISTER_CUSTOM_CALL_TARGET(RunUserOp);

std::string Describe(DataType dtype, const TensorShape &shape) {
  std::string line = DataTypeString(dtype) + " variable";
  for (auto size : shape.dim_sizes()) line += " " + std::to_string(size);
  return line + "\n";
}

// Gives the op the outputs of `target`, whose operands are the address `state` and then the op's inputs.
void CallHost(XlaOpKernelContext *c, const char *target, void *state, const std::vector<TensorShape> &shapes,
              bool has_side_effect) {
  std::vector<xla::XlaOp> operands = {xla::ConstantR0<uint64>(c->builder(), reinterpret_cast<uint64>(state))};
  std::vector<xla::Shape> layouts = {xla::ShapeUtil::MakeShape(xla::U64, {})}, results(shapes.size());
  for (int i = 0; i < c->num_inputs(); ++i) {
    operands.push_back(c->Input(i));
    layouts.push_back(TensorShapeToXLAShape(c->input_xla_type(i), c->InputShape(i)));
  }
  for (int i = 0; i < c->num_outputs(); ++i)
    OP_REQUIRES_OK(c, TensorShapeToXLAShape(c->expected_output_dtype(i), shapes[i], &results[i]));
  const auto tuple = xla::CustomCallWithLayout(c->builder(), target, operands, xla::ShapeUtil::MakeTupleShape(results),
                                               layouts, "", has_side_effect);
  for (int i = 0; i < c->num_outputs(); ++i) c->SetOutput(i, xla::GetTupleElement(tuple, i));
}

class UserOp : public XlaOpKernel {
public:
  explicit UserOp(OpKernelConstruction *c) : XlaOpKernel(c) {
    OP_REQUIRES_OK(c, c->GetAttr("library_path", &library));
    OP_REQUIRES_OK(c, c->GetAttr("op_name", &symbol));
    OP_REQUIRES_OK(c, c->GetAttr("attributes", &attributes));
    OP_REQUIRES_OK(c, c->GetAttr("output_shapes", &shapes)); // Fails on a size that is not static.
    OP_REQUIRES_OK(c, c->GetAttr("gradient_size", &gradient_size));
    OP_REQUIRES_OK(c, c->GetAttr("partial_derivative_index", &gradient_index));
  }

  void Compile(XlaOpKernelContext *c) override {
    std::string inputs, outputs;
    for (int i = 0; i < c->num_inputs(); ++i) inputs += Describe(c->input_type(i), c->InputShape(i));
    for (int i = 0; i < num_outputs(); ++i) outputs += Describe(output_type(i), shapes[i]);
    void *op = plugin_compile(library.c_str(), symbol.c_str(), attributes.c_str(), inputs.c_str(), outputs.c_str(),
                              gradient_size, gradient_index);
    OP_REQUIRES(c, op, errors::Internal(plugin_error()));
    CallHost(c, "RunUserOp", op, shapes, /*has_side_effect=*/!plugin_is_stateless(op));
  }

private:
  std::string library, symbol, attributes;
  std::vector<TensorShape> shapes;
  int gradient_size, gradient_index;
};

REGISTER_XLA_OP(Name("IpuUserOp").CompilationOnly(), UserOp);

// The calls have no kernel: python/ipu/compiler.py turns them into TensorFlow's own.
#define REGISTER_CALL(name)                                                                                            \
  REGISTER_OP(name)                                                                                                    \
      .Input("inputs: Tin")                                                                                            \
      .Output("output: Tout")                                                                                          \
      .Attr("to_apply: func")                                                                                          \
      .Attr("Tin: list(type) >= 0")                                                                                    \
      .Attr("Tout: list(type) >= 0")                                                                                   \
      .Attr("output_shapes: list(shape) >= 0")                                                                         \
      .SetIsStateful()                                                                                                 \
      .SetShapeFn(DeclaredShapes)

REGISTER_CALL("Function");
REGISTER_CALL("Pipeline");
REGISTER_CALL("PipelineStage");
REGISTER_CALL("PipelineStageBackward");
REGISTER_CALL("ResourceUpdate");

REGISTER_OP("IpuCrossReplicaSum")
    .Input("input: dtype")
    .Output("output: dtype")
    .Attr("dtype: {float16, float32, int32}")
    .SetShapeFn(shape_inference::UnchangedShape);

struct SumOfOneReplica : XlaOpKernel {
  using XlaOpKernel::XlaOpKernel;
  void Compile(XlaOpKernelContext *c) override { c->SetOutput(0, c->Input(0)); }
};

REGISTER_XLA_OP(Name("IpuCrossReplicaSum").CompilationOnly(), SumOfOneReplica);

REGISTER_OP("PopDatastreamInfeedDequeue")
    .Output("outputs: output_types")
    .Attr("feed_id: string")
    .Attr("output_types: list(type) >= 1")
    .Attr("output_shapes: list(shape) >= 1")
    .SetIsStateful()
    .SetShapeFn(DeclaredShapes);

REGISTER_OP("PopDatastreamOutfeedEnqueue")
    .Input("inputs: output_types")
    .Attr("output_types: list(type) >= 1")
    .Attr("feed_id: string")
    .SetIsStateful()
    .SetShapeFn(shape_inference::NoOutputs);

std::map<std::string, std::deque<std::string>> queues; // The bytes of each tensor.

extern "C" void feed_push(const char *feed, const char *data, std::size_t size) {
  queues[feed].emplace_back(data, size);
}

extern "C" int feed_length(const char *feed) { return queues[feed].size(); }

extern "C" void feed_pop(const char *feed, char *data) {
  queues[feed].at(0).copy(data, std::string::npos);
  queues[feed].pop_front();
}

struct Transfer {
  std::string feed;
  std::vector<std::size_t> input_bytes;
  int output_count;
};

// Operand 0 holds the address of the Transfer.
void RunTransfer(void *outputs, const void **operands) {
  const Transfer &transfer = **static_cast<const Transfer *const *>(operands[0]);
  for (std::size_t i = 0; i < transfer.input_bytes.size(); ++i)
    feed_push(transfer.feed.c_str(), static_cast<const char *>(operands[i + 1]), transfer.input_bytes[i]);
  for (int i = 0; i < transfer.output_count; ++i) feed_pop(transfer.feed.c_str(), static_cast<char **>(outputs)[i]);
}
XLA_CPU_REGISTER_CUSTOM_CALL_TARGET(RunTransfer);

// Enqueues its inputs, and dequeues its outputs.
class FeedOp : public XlaOpKernel {
public:
  explicit FeedOp(OpKernelConstruction *c) : XlaOpKernel(c) {
    OP_REQUIRES_OK(c, c->GetAttr("feed_id", &feed));
    if (num_outputs()) OP_REQUIRES_OK(c, c->GetAttr("output_shapes", &shapes));
  }

  void Compile(XlaOpKernelContext *c) override {
    auto *transfer = new Transfer{feed, {}, num_outputs()}; // Compiled programs refer to it.
    for (int i = 0; i < c->num_inputs(); ++i)
      transfer->input_bytes.push_back(c->InputShape(i).num_elements() * DataTypeSize(c->input_type(i)));
    CallHost(c, "RunTransfer", transfer, shapes, /*has_side_effect=*/true);
  }

private:
  std::string feed;
  std::vector<TensorShape> shapes;
};

REGISTER_XLA_OP(Name("PopDatastreamInfeedDequeue").CompilationOnly(), FeedOp);
REGISTER_XLA_OP(Name("PopDatastreamOutfeedEnqueue").CompilationOnly(), FeedOp);

} // namespace
} // namespace tensorflow
