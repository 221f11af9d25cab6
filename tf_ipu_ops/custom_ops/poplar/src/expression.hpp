// Turns one output of a formula into a popops expression.
#pragma once

#include "formula.hpp"

#include <functional>
#include <popops/Expr.hpp>

namespace tf_ipu_ops {

struct Expression {
  popops::expr::Any tree;
  std::vector<std::size_t> operands; // The node that each placeholder stands for, from _1 on.
  std::size_t operations;
};

// The tree under the node `root`, down to the nodes for which `isTensor` holds. A constant that popops would mishandle
// becomes an operand too. `operands` starts the list of operands.
// Throws poplibs_error if popops lacks one of the ops, or if the tree is too large.
Expression buildExpression(const Formula &formula, std::size_t root, const std::function<bool(std::size_t)> &isTensor,
                           std::vector<std::size_t> operands);

} // namespace tf_ipu_ops
