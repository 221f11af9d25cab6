#include "access.hpp"

#include <cmath>
#include <cstdint>
#include <numeric>

namespace poplar {

std::string Type::toString() const {
  static const char *names[] = {"none", "bool", "int", "half", "float"};
  return names[id];
}

double roundTo(Type type, double value) {
  if (type == FLOAT) return float(value);
  if (type == BOOL) return value != 0;
  if (type == INT) return std::fabs(value) < 0x1p63 ? std::int32_t(std::int64_t(value)) : 0;
  if (!std::isfinite(value) || value == 0) return value;
  const double spacing = std::ldexp(1.0, std::max(std::ilogb(value), -14) - 10);
  const double rounded = std::nearbyint(value / spacing) * spacing;
  return std::fabs(rounded) > 65504 ? std::copysign(INFINITY, value) : rounded;
}

std::size_t product(const Shape &shape) {
  return std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies<>());
}

std::string toString(const Shape &shape) {
  std::string text;
  for (auto size : shape) text += (text.empty() ? "" : ",") + std::to_string(size);
  return "{" + text + "}";
}

Tensor Access::create(Type type, const Shape &shape, bool isMapped) {
  Tensor t;
  t.variable = std::make_shared<Variable>(Variable{type, Values(product(shape), NAN), false, isMapped});
  t.dims = shape;
  t.offsets.resize(product(shape));
  std::iota(t.offsets.begin(), t.offsets.end(), 0);
  return t;
}

Values Access::read(const Tensor &t) {
  Values values;
  values.reserve(t.offsets.size());
  for (auto offset : t.offsets) values.push_back(t.variable->data[offset]);
  return values;
}

void Access::write(const Tensor &t, const Values &values) {
  for (std::size_t i = 0; i < values.size(); ++i) t.variable->data[t.offsets[i]] = roundTo(t.elementType(), values[i]);
}

void Access::add(program::Program &program, Step step) {
  if (!step.writes.isParallelWriteable())
    throw poplar_error(step.description + " writes to a tensor that is not parallel-writeable");
  program.steps.push_back(std::move(step));
}

Type Tensor::elementType() const { return variable->type; }

bool Tensor::containsConstant() const { return variable->isConstant; }

bool Tensor::containsAliases() const {
  std::vector<bool> seen(variable->data.size());
  for (auto offset : offsets) {
    if (seen[offset]) return true;
    seen[offset] = true;
  }
  return false;
}

Tensor Tensor::reshape(const Shape &shape) const {
  if (product(shape) != numElements()) throw poplar_error("Cannot reshape " + toString(dims) + " to " + toString(shape));
  Tensor view = *this;
  view.dims = shape;
  return view;
}

Tensor Tensor::broadcast(unsigned times, unsigned axis) const {
  Tensor view = *this;
  view.dims.at(axis) *= times;
  view.offsets.clear();
  const auto block = product(Shape(dims.begin() + axis, dims.end()));
  for (auto start = offsets.begin(); start != offsets.end(); start += block)
    for (unsigned i = 0; i < times; ++i) view.offsets.insert(view.offsets.end(), start, start + block);
  return view;
}

program::Copy::Copy(Tensor source, Tensor destination, bool, const DebugContext &) {
  if (source.elementType() != destination.elementType() || source.numElements() != destination.numElements())
    throw poplar_error("Copy between tensors of different types or sizes");
  Access::add(*this, {"copy", {source}, destination, [=] { return Access::read(source); }});
}

Tensor Graph::addVariable(const Type &type, const Shape &shape, const DebugContext &) {
  return Access::create(type, shape, false);
}

Tensor Graph::constant(const Type &type, const Shape &shape, double value) {
  const Tensor t = Access::create(type, shape, false);
  Access::write(t, Values(t.numElements(), value));
  Access::variable(t).isConstant = true;
  return t;
}

Tensor Graph::clone(const Type &type, const Tensor &t, const DebugContext &) {
  return Access::create(type, t.shape(), Access::variable(t).isMapped);
}

void Graph::setTileMapping(const Tensor &t, unsigned) { Access::variable(t).isMapped = true; }

} // namespace poplar
