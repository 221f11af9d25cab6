// Evaluates a formula with one popops::map for each of its outputs.
#pragma once

#include "formula.hpp"

#include <poplar/Graph.hpp>
#include <poplar/Program.hpp>

namespace tf_ipu_ops {

enum class Destination { NewTensor, FirstInput };

// Returns the formula's last output, in the shape that `inputs` broadcast to. The others are temporaries, which later
// outputs read. The first input is overwritten only if that is asked for, and it is parallel-writeable.
// Throws poplibs_error if the inputs do not suit the formula or do not broadcast.
poplar::Tensor mapFormula(poplar::Graph &graph, const Formula &formula, const std::vector<poplar::Tensor> &inputs,
                          Destination destination, poplar::program::Sequence &program, const std::string &name);

} // namespace tf_ipu_ops
