#include "access.hpp"

#include <cmath>
#include <popnn/NonLinearity.hpp>
#include <poputil/exceptions.hpp>

using namespace poplar;

namespace popnn {
namespace {

std::string checkedName(NonLinearityType kind, const Tensor &t) {
  if (t.elementType() != FLOAT && t.elementType() != HALF)
    throw poputil::poplibs_error("popnn has no vertex for " + t.elementType().toString());
  if (kind == NonLinearityType::RELU) return "popnn relu";
  return kind == NonLinearityType::TANH ? "popnn tanh" : "popnn sigmoid";
}

double activation(NonLinearityType kind, double x) {
  if (kind == NonLinearityType::RELU) return x > 0 ? x : 0;
  return kind == NonLinearityType::TANH ? std::tanh(x) : 1 / (1 + std::exp(-x));
}

double slope(NonLinearityType kind, Type type, double y) {
  if (kind == NonLinearityType::RELU) return y > 0;
  return roundTo(type, (kind == NonLinearityType::TANH ? 1 : y) - roundTo(type, y * y));
}

void forward(NonLinearityType kind, Tensor x, Tensor y, program::Sequence &program, const std::string &suffix) {
  Access::add(program, {checkedName(kind, x) + suffix, {x}, y, [=] {
                          Values values = Access::read(x);
                          for (double &v : values) v = activation(kind, v);
                          return values;
                        }});
}

} // namespace

Tensor nonLinearity(Graph &, NonLinearityType kind, Tensor x, program::Sequence &program, const DebugContext &) {
  const Tensor y = Access::create(x.elementType(), x.shape());
  forward(kind, x, y, program, "");
  return y;
}

void nonLinearityInPlace(Graph &, NonLinearityType kind, Tensor x, program::Sequence &program, const DebugContext &) {
  forward(kind, x, x, program, " in place");
}

Tensor nonLinearityInputGradient(Graph &, NonLinearityType kind, Tensor y, Tensor dy, program::Sequence &program,
                                 const DebugContext &) {
  const Type type = y.elementType();
  if (y.numElements() != dy.numElements() || type != dy.elementType())
    throw poputil::poplibs_error("popnn does not broadcast or cast a gradient's operands");
  const Tensor dx = Access::create(type, y.shape());
  Access::add(program, {checkedName(kind, y) + " gradient", {y, dy}, dx, [=] {
                          Values values = Access::read(dy);
                          const Values outputs = Access::read(y);
                          for (std::size_t i = 0; i < values.size(); ++i) values[i] *= slope(kind, type, outputs[i]);
                          return values;
                        }});
  return dx;
}

} // namespace popnn
