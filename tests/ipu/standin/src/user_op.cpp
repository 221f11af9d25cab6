// IpuUserOp for stock TensorFlow 2.6. Like Graphcore's, it is stateful, has an XLA kernel and no other, and loads the
// library while XLA compiles. XLA's CPU back end stands in for the IPU's.
#include "plugin.hpp"

#include "tensorflow/compiler/tf2xla/shape_util.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "tensorflow/compiler/tf2xla/xla_op_registry.h"
#include "tensorflow/compiler/xla/service/custom_call_target_registry.h"
#include "tensorflow/core/framework/common_shape_fns.h"

namespace tensorflow {
namespace {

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
    .SetShapeFn([](shape_inference::InferenceContext *c) {
      std::vector<PartialTensorShape> shapes;
      TF_RETURN_IF_ERROR(c->GetAttr("output_shapes", &shapes));
      for (int i = 0; i < c->num_outputs(); ++i) {
        shape_inference::ShapeHandle shape;
        TF_RETURN_IF_ERROR(c->MakeShapeFromPartialTensorShape(shapes.at(i), &shape));
        c->set_output(i, shape);
      }
      return Status::OK();
    });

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
    std::vector<xla::Shape> results(shapes.size());
    for (int i = 0; i < c->num_inputs(); ++i) inputs += Describe(c->input_type(i), c->InputShape(i));
    for (int i = 0; i < num_outputs(); ++i) {
      outputs += Describe(output_type(i), shapes[i]);
      OP_REQUIRES_OK(c, TensorShapeToXLAShape(output_type(i), shapes[i], &results[i]));
    }
    void *op = plugin_compile(library.c_str(), symbol.c_str(), attributes.c_str(), inputs.c_str(), outputs.c_str(),
                              gradient_size, gradient_index);
    OP_REQUIRES(c, op, errors::Internal(plugin_error()));

    std::vector<xla::XlaOp> operands = {xla::ConstantR0<uint64>(c->builder(), reinterpret_cast<uint64>(op))};
    std::vector<xla::Shape> layouts = {xla::ShapeUtil::MakeShape(xla::U64, {})};
    for (int i = 0; i < c->num_inputs(); ++i) {
      operands.push_back(c->Input(i));
      layouts.push_back(TensorShapeToXLAShape(c->input_xla_type(i), c->InputShape(i)));
    }
    const auto tuple = xla::CustomCallWithLayout(c->builder(), "RunUserOp", operands,
                                                 xla::ShapeUtil::MakeTupleShape(results), layouts, "",
                                                 /*has_side_effect=*/!plugin_is_stateless(op));
    for (int i = 0; i < num_outputs(); ++i) c->SetOutput(i, xla::GetTupleElement(tuple, i));
  }

private:
  std::string library, symbol, attributes;
  std::vector<TensorShape> shapes;
  int gradient_size, gradient_index;
};

REGISTER_XLA_OP(Name("IpuUserOp").CompilationOnly(), UserOp);

} // namespace
} // namespace tensorflow
