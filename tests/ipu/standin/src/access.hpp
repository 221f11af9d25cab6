// What the stand-in's own libraries see of tensors and programs, and a custom op does not.
#pragma once

#include <poplar/Graph.hpp>

namespace poplar {

using Shape = std::vector<std::size_t>;
using Values = std::vector<double>; // A double holds any value of any element type.

struct Variable {
  Type type;
  Values data;
  bool isConstant = false, isMapped = false;
};

struct Access {
  using Step = program::Program::Step;

  static Variable &variable(const Tensor &t) { return *t.variable; }
  static std::vector<Step> &steps(program::Program &program) { return program.steps; }
  static Tensor create(Type, const Shape &, bool isMapped = true);
  static Values read(const Tensor &);
  static void write(const Tensor &, const Values &);
  static void add(program::Program &, Step);
};

// The value of `type` nearest to `value`. Ties go to even, and integers truncate and wrap.
double roundTo(Type type, double value);
std::size_t product(const Shape &);
std::string toString(const Shape &);

} // namespace poplar
