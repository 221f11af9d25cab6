#include "map.hpp"
#include "expression.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <popops/Cast.hpp>
#include <popops/ElementWise.hpp>
#include <poputil/Broadcast.hpp>
#include <poputil/TileMapping.hpp>
#include <poputil/exceptions.hpp>

namespace tf_ipu_ops {
namespace {

using poplar::Tensor;
using Shape = std::vector<std::size_t>;

// popops's optimizer turns x*1 and x+0 into casts that can have the wrong type, changes the special values of constant
// powers, and takes time exponential in the depth of the tree. Formulas arrive simplified.
poplar::OptionFlags mapOptions() { return poplar::OptionFlags{{"enableExpressionOptimizations", "false"}}; }

Shape broadcastShape(const std::vector<Tensor> &tensors) {
  Tensor common = tensors[0];
  for (Tensor t : tensors) poputil::broadcastToMatch(common, t);
  return common.shape();
}

struct Mapper {
  poplar::Graph &graph;
  const Formula &formula;
  const std::vector<Tensor> &inputs;
  poplar::program::Sequence &program;
  const std::string &name;
  const Shape shape;
  std::map<std::size_t, Tensor> tensors; // By node.

  // The tree under `root`, down to the inputs and the earlier outputs.
  Expression expression(std::size_t root, const std::vector<std::size_t> &firstOperands = {}) const {
    const auto isTensor = [&](std::size_t index) {
      return formula.nodes[index].op == "input" || (index != root && isStep(index));
    };
    return buildExpression(formula, root, isTensor, firstOperands);
  }

  bool isStep(std::size_t index) const { return std::count(formula.outputs.begin(), formula.outputs.end(), index); }

  // Whether the step `root` may overwrite the node `index`: a temporary like its result, which no later step reads.
  bool mayReuse(std::size_t index, std::size_t root) const {
    if (!isStep(index) || formula.nodes[index].type != formula.nodes[root].type) return false;
    if (tensors.at(index).shape() != shape || tensors.at(index).numElements() == 1) return false;
    return std::none_of(formula.outputs.begin(), formula.outputs.end(), [&](std::size_t step) {
      const std::vector<std::size_t> read = expression(step).operands;
      return step > root && std::count(read.begin(), read.end(), index);
    });
  }

  std::vector<Tensor> operands(const Expression &e) {
    std::vector<Tensor> result;
    for (std::size_t index : e.operands) result.push_back(operand(index, e.operations > 1));
    return result;
  }

  Tensor map(std::size_t root) {
    const Expression e = expression(root);
    for (std::size_t index : e.operands)
      if (e.operations > 1 && mayReuse(index, root)) return mapInPlace(root, index);
    return popops::map(graph, e.tree, operands(e), program, name, mapOptions());
  }

  Tensor mapInPlace(std::size_t root, std::size_t target) {
    const Expression e = expression(root, {target});
    popops::mapInPlace(graph, e.tree, operands(e), program, name, mapOptions());
    return tensors.at(target);
  }

  // popops gives a scalar for scalar operands, whatever the shapes of the inputs that `root` does not read.
  Tensor mapToFullShape(std::size_t root) {
    const Tensor y = map(root);
    const std::size_t size = std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies<>());
    return y.numElements() == size ? y.reshape(shape) : copy(y, allocate(y.elementType()));
  }

  Tensor mapToFirstInput(std::size_t root) {
    const Expression e = expression(root);
    for (std::size_t index : e.operands)
      if (formula.nodes[index].op == "input" && formula.nodes[index].value == 0) return mapInPlace(root, index);
    if (formula.nodes[root].op != "cast" || e.operations > 1) return copy(map(root), inputs[0]);
    Tensor source = operands(e).at(0);
    poputil::broadcastToMatch(source, shape);
    popops::castWithOutput(graph, source, inputs[0], program, name);
    return inputs[0];
  }

  // A scalar, or a tensor of the result's shape. With those, and no aliases, several operations become one codelet.
  // Otherwise popops would run them one by one, and then mapInPlace loses a result that passes through a cast.
  Tensor operand(std::size_t index, bool forCodelet) {
    if (!tensors.count(index)) tensors.emplace(index, constant(formula.nodes[index]));
    Tensor &t = tensors.at(index);
    if (t.numElements() == 1) return t.reshape({});
    poputil::broadcastToMatch(t, shape);
    if (forCodelet && t.containsAliases()) t = copy(t, allocate(t.elementType()));
    return t;
  }

  Tensor constant(const Node &node) {
    const bool isReal = node.type == poplar::FLOAT || node.type == poplar::HALF;
    const Tensor t = isReal                      ? graph.addConstant(node.type, {}, static_cast<float>(node.value), name)
                     : node.type == poplar::BOOL ? graph.addConstant(node.type, {}, node.value != 0, name)
                                                 : graph.addConstant(node.type, {}, static_cast<int>(node.value), name);
    graph.setTileMapping(t, 0);
    return t;
  }

  // A tensor of the result's shape, on the same tiles as an input if one can serve as a model.
  Tensor allocate(const poplar::Type &type) {
    for (const Tensor &input : inputs)
      if (input.shape() == shape && input.isParallelWriteable()) return graph.clone(type, input, name);
    const Tensor t = graph.addVariable(type, shape, name);
    poputil::mapTensorLinearly(graph, t);
    return t;
  }

  Tensor copy(Tensor source, const Tensor &destination) {
    poputil::broadcastToMatch(source, shape);
    program.add(poplar::program::Copy(source, destination, false, name));
    return destination;
  }
};

} // namespace

Tensor mapFormula(poplar::Graph &graph, const Formula &formula, const std::vector<Tensor> &inputs,
                  Destination destination, poplar::program::Sequence &program, const std::string &name) {
  std::vector<poplar::Type> types;
  for (const Tensor &input : inputs) types.push_back(input.elementType());
  if (types != formula.inputTypes) throw poputil::poplibs_error("tf_ipu_ops: the inputs do not suit the formula");

  Mapper mapper{graph, formula, inputs, program, name, broadcastShape(inputs), {}};
  const std::size_t last = formula.outputs.back();
  const bool overwrites = destination == Destination::FirstInput && inputs[0].isParallelWriteable();
  if (overwrites && (inputs[0].shape() != mapper.shape || types[0] != formula.nodes[last].type))
    throw poputil::poplibs_error("tf_ipu_ops: the first input cannot hold the result");

  for (std::size_t index = 0; index < formula.nodes.size(); ++index)
    if (const Node &node = formula.nodes[index]; node.op == "input")
      mapper.tensors.emplace(index, inputs[static_cast<std::size_t>(node.value)]);
  for (std::size_t index : formula.outputs)
    if (index != last) mapper.tensors.emplace(index, mapper.map(index));
  return overwrites ? mapper.mapToFirstInput(last) : mapper.mapToFullShape(last);
}

} // namespace tf_ipu_ops
