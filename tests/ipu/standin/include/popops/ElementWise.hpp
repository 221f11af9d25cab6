#pragma once

#include <poplar/Graph.hpp>
#include <popops/Expr.hpp>

namespace popops {

poplar::Tensor map(poplar::Graph &, const expr::Expr &, const std::vector<poplar::Tensor> &,
                   poplar::program::Sequence &, const poplar::DebugContext & = {}, const poplar::OptionFlags & = {});
void mapInPlace(poplar::Graph &, const expr::Expr &, const std::vector<poplar::Tensor> &, poplar::program::Sequence &,
                const poplar::DebugContext & = {}, const poplar::OptionFlags & = {});

} // namespace popops
