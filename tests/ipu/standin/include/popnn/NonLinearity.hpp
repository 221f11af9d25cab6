#pragma once

#include <poplar/Graph.hpp>

namespace popnn {

enum class NonLinearityType { RELU, SIGMOID, TANH };

poplar::Tensor nonLinearity(poplar::Graph &, NonLinearityType, poplar::Tensor, poplar::program::Sequence &,
                            const poplar::DebugContext & = {});
void nonLinearityInPlace(poplar::Graph &, NonLinearityType, poplar::Tensor, poplar::program::Sequence &,
                         const poplar::DebugContext & = {});
poplar::Tensor nonLinearityInputGradient(poplar::Graph &, NonLinearityType, poplar::Tensor output,
                                         poplar::Tensor outputGradient, poplar::program::Sequence &,
                                         const poplar::DebugContext & = {});

} // namespace popnn
