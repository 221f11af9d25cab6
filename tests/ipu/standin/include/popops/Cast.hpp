#pragma once

#include <poplar/Graph.hpp>

namespace popops {

void castWithOutput(poplar::Graph &, const poplar::Tensor &source, const poplar::Tensor &destination,
                    poplar::program::Sequence &, const poplar::DebugContext & = {});

} // namespace popops
