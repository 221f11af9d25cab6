#pragma once

#include <poplar/Tensor.hpp>

namespace poputil {

void broadcastToMatch(poplar::Tensor &, const std::vector<std::size_t> &shape);
void broadcastToMatch(poplar::Tensor &, poplar::Tensor &);

} // namespace poputil
