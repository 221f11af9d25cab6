// Formulas as tf_ipu_ops.ir.serialize writes them.
#pragma once

#include <cstddef>
#include <poplar/Tensor.hpp>
#include <string>
#include <vector>

namespace tf_ipu_ops {

struct Node {
  std::string op;
  poplar::Type type;
  std::vector<std::size_t> args; // Indices of earlier nodes.
  double value;                  // An input's position, or a constant's number.
};

struct Formula {
  std::vector<poplar::Type> inputTypes;
  std::vector<Node> nodes;
  std::vector<std::size_t> outputs;
};

// Throws poplibs_error if the text is malformed, or names a dtype that the IPU lacks.
Formula parseFormula(const std::string &text);

} // namespace tf_ipu_ops
