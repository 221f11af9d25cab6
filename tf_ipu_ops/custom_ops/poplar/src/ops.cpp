// The symbols that Graphcore's TensorFlow loads. Each op has one output.
//
// Gradients are ops of their own rather than `_grad` symbols, which would keep every forward input and output alive.
// Metadata functions do not see attributes, so each combination of claims needs its own symbol.
#include "formula.hpp"
#include "map.hpp"

#include <cstdint>
#include <map>
#include <popnn/NonLinearity.hpp>

namespace tf_ipu_ops {
namespace {

using popnn::NonLinearityType;
using poplar::Tensor;

struct Call {
  poplar::Graph &graph;
  const std::vector<Tensor> &inputs;
  const std::string &attributes, &name;
  poplar::program::Sequence &program;
};

Tensor formula(const Call &call, Destination destination) {
  return mapFormula(call.graph, parseFormula(call.attributes), call.inputs, destination, call.program, call.name);
}

Tensor activation(const Call &call, NonLinearityType type, Destination destination) {
  const Tensor &x = call.inputs.at(0);
  if (destination == Destination::NewTensor || !x.isParallelWriteable())
    return popnn::nonLinearity(call.graph, type, x, call.program, call.name);
  popnn::nonLinearityInPlace(call.graph, type, x, call.program, call.name);
  return x;
}

Tensor activationGradient(const Call &call, NonLinearityType type) {
  const Tensor &dy = call.inputs.at(0), &y = call.inputs.at(1);
  return popnn::nonLinearityInputGradient(call.graph, type, y, dy, call.program, call.name);
}

// What the metadata claims. `Elementwise` is for operands that all have the output's shape: Graphcore's compiler
// allocates one operand of two as a clone of the other. `InPlace` says that the output is input 0.
// No output is declared identical across replicas, as that would hold whatever the operands.
enum Claim { None = 0, Elementwise = 1, InPlace = 2 };

} // namespace

#define TF_IPU_OPS_EXPORT extern "C" __attribute__((visibility("default")))

#define TF_IPU_OPS_DEFINE(symbol, claim, result)                                                                       \
  TF_IPU_OPS_EXPORT poplar::program::Program symbol(poplar::Graph &graph, const std::vector<Tensor> &inputs,           \
                                                    std::vector<Tensor> &outputs, const std::string &attributes,       \
                                                    const std::string &debugPrefix) {                                  \
    poplar::program::Sequence program;                                                                                 \
    const Call call{graph, inputs, attributes, debugPrefix, program};                                                  \
    outputs.push_back(result);                                                                                         \
    return program;                                                                                                    \
  }                                                                                                                    \
  TF_IPU_OPS_EXPORT void symbol##_metadata(std::vector<std::int64_t> &, std::vector<std::int64_t> &,                   \
                                           std::map<std::int64_t, std::int64_t> &inputToOutputAliasing,                \
                                           bool &isElementwise, bool &isStateless, bool &isHashable, std::uint32_t) {  \
    if ((claim) & InPlace) inputToOutputAliasing[0] = 0;                                                               \
    isElementwise = (claim) & Elementwise;                                                                             \
    isStateless = isHashable = true;                                                                                   \
  }

extern "C" {
__attribute__((visibility("default"))) std::int32_t custom_op_api_level = 5;
}

TF_IPU_OPS_DEFINE(IpuOpsMap, Elementwise, formula(call, Destination::NewTensor))
TF_IPU_OPS_DEFINE(IpuOpsMapInplace, Elementwise | InPlace, formula(call, Destination::FirstInput))
TF_IPU_OPS_DEFINE(IpuOpsBroadcastingMap, None, formula(call, Destination::NewTensor))
TF_IPU_OPS_DEFINE(IpuOpsBroadcastingMapInplace, InPlace, formula(call, Destination::FirstInput))

#define TF_IPU_OPS_DEFINE_ACTIVATION(symbol, type)                                                                     \
  TF_IPU_OPS_DEFINE(symbol, Elementwise, activation(call, type, Destination::NewTensor))                               \
  TF_IPU_OPS_DEFINE(symbol##Inplace, Elementwise | InPlace, activation(call, type, Destination::FirstInput))           \
  TF_IPU_OPS_DEFINE(symbol##Grad, Elementwise, activationGradient(call, type))

TF_IPU_OPS_DEFINE_ACTIVATION(IpuOpsSigmoid, NonLinearityType::SIGMOID)
TF_IPU_OPS_DEFINE_ACTIVATION(IpuOpsTanh, NonLinearityType::TANH)
TF_IPU_OPS_DEFINE(IpuOpsReluGrad, Elementwise, activationGradient(call, NonLinearityType::RELU))

} // namespace tf_ipu_ops
