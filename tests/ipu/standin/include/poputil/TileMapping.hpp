#pragma once

#include <poplar/Graph.hpp>

namespace poputil {

void mapTensorLinearly(poplar::Graph &, const poplar::Tensor &);

} // namespace poputil
