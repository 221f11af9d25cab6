#include "access.hpp"

#include <poputil/Broadcast.hpp>
#include <poputil/TileMapping.hpp>
#include <poputil/exceptions.hpp>

using namespace poplar;

namespace poputil {
namespace {

Shape padded(Shape shape, std::size_t rank) {
  if (shape.size() < rank) shape.insert(shape.begin(), rank - shape.size(), 1);
  return shape;
}

} // namespace

void broadcastToMatch(Tensor &t, const Shape &shape) {
  const Shape from = padded(t.shape(), shape.size()), to = padded(shape, from.size());
  t = t.reshape(from);
  for (unsigned axis = 0; axis < to.size(); ++axis) {
    if (from[axis] == to[axis]) continue;
    if (from[axis] != 1) throw poplibs_error("Cannot broadcast " + toString(from) + " to " + toString(shape));
    t = t.broadcast(to[axis], axis);
  }
}

void broadcastToMatch(Tensor &a, Tensor &b) {
  Shape shape = padded(a.shape(), b.rank());
  const Shape other = padded(b.shape(), a.rank());
  for (unsigned axis = 0; axis < shape.size(); ++axis)
    if (shape[axis] == 1) shape[axis] = other[axis];
  broadcastToMatch(a, shape);
  broadcastToMatch(b, shape);
}

void mapTensorLinearly(Graph &graph, const Tensor &t) { graph.setTileMapping(t, 0); }

} // namespace poputil
