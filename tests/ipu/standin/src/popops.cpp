// Stand-in for popops::map. It rounds after every node, and it raises an error wherever PopLibs would raise one,
// generate a codelet that does not compile, or silently give a wrong answer.
#include "access.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <optional>
#include <popops/Cast.hpp>
#include <popops/ElementWise.hpp>
#include <poputil/Broadcast.hpp>
#include <poputil/exceptions.hpp>

using namespace poplar;
using poputil::poplibs_error;

namespace popops {
namespace {

using expr::Tree;
using U = expr::UnaryOpType;
using B = expr::BinaryOpType;
using Tensors = std::vector<Tensor>;

enum Accepts { REALS = 1, INTS = 2, BOOLS = 4, NUMBERS = REALS | INTS };

struct Op {
  int accepts;
  double (*apply)(double, double);
  bool returnsBool = false;
};

#define F(value) [](double a, [[maybe_unused]] double b) -> double { return value; }

const Op &opOf(const Tree &node) {
  static const std::map<U, Op> unary = {
      {U::ABSOLUTE, {NUMBERS, F(std::fabs(a))}},
      {U::ASIN, {REALS, F(std::asin(a))}},
      {U::BITWISE_NOT, {INTS, F(~int(a))}},
      {U::CEIL, {REALS, F(std::ceil(a))}},
      {U::COS, {REALS, F(std::cos(a))}},
      {U::ERF, {REALS, F(std::erf(a))}},
      {U::EXPONENT, {REALS, F(std::exp(a))}},
      {U::EXPONENT_MINUS_ONE, {REALS, F(std::expm1(a))}},
      {U::FLOOR, {REALS, F(std::floor(a))}},
      {U::INVERSE, {REALS, F(1 / a)}},
      {U::LOGARITHM, {REALS, F(std::log(a))}},
      {U::LOGARITHM_ONE_PLUS, {REALS, F(std::log1p(a))}},
      {U::LOGICAL_NOT, {BOOLS, F(!a), true}},
      {U::NEGATE, {NUMBERS, F(-a)}},
      {U::RELU, {REALS, F(a > 0 ? a : 0)}},
      {U::SIGMOID, {REALS, F(1 / (1 + std::exp(-a)))}},
      {U::SIN, {REALS, F(std::sin(a))}},
      {U::SQRT, {NUMBERS, F(std::sqrt(a))}},
      {U::TAN, {REALS, F(std::tan(a))}},
      {U::TANH, {REALS, F(std::tanh(a))}},
  };
  static const std::map<B, Op> binary = {
      {B::ADD, {NUMBERS, F(a + b)}},
      {B::ATAN2, {REALS, F(std::atan2(a, b))}},
      {B::BITWISE_AND, {INTS, F(int(a) & int(b))}},
      {B::BITWISE_OR, {INTS, F(int(a) | int(b))}},
      {B::BITWISE_XOR, {INTS, F(int(a) ^ int(b))}},
      {B::DIVIDE, {NUMBERS, F(a / b)}},
      {B::EQUAL, {NUMBERS | BOOLS, F(a == b), true}},
      {B::LESS_THAN, {NUMBERS, F(a < b), true}},
      {B::LESS_THAN_EQUAL, {NUMBERS, F(a <= b), true}},
      {B::LOGICAL_AND, {BOOLS, F(a && b), true}},
      {B::LOGICAL_OR, {BOOLS, F(a || b), true}},
      {B::MAXIMUM, {NUMBERS, F(std::fmax(a, b))}},
      {B::MINIMUM, {NUMBERS, F(std::fmin(a, b))}},
      {B::MULTIPLY, {NUMBERS, F(a * b)}},
      {B::NOT_EQUAL, {NUMBERS | BOOLS, F(a != b), true}},
      {B::POWER, {NUMBERS, F(std::pow(a, b))}},
      {B::REMAINDER, {NUMBERS, F(std::fmod(a, b))}},
      {B::SUBTRACT, {NUMBERS, F(a - b)}},
  };
  return node.kind == Tree::UNARY ? unary.at(U(node.code)) : binary.at(B(node.code));
}

bool is(const Tree &node, U op) { return node.kind == Tree::UNARY && U(node.code) == op; }
bool is(const Tree &node, B op) { return node.kind == Tree::BINARY && B(node.code) == op; }
bool equals(const Tree &node, double value) { return node.kind == Tree::CONSTANT && node.value == value; }
bool isReal(Type type) { return type == FLOAT || type == HALF; }

template <typename Predicate> int count(const Tree &node, const Predicate &predicate) {
  int total = predicate(node);
  for (const Tree &arg : node.args) total += count(arg, predicate);
  return total;
}

const Tensor &tensorOf(const Tree &node, const Tensors &ts) {
  if (node.code < 1 || node.code > int(ts.size()))
    throw poplibs_error("Invalid placeholder _" + std::to_string(node.code));
  return ts[node.code - 1];
}

// The type that PopLibs's optimizer believes a node to have: that of its leftmost leaf.
Type leftmostType(const Tree &node, const Tensors &ts) {
  if (node.kind == Tree::PLACEHOLDER) return tensorOf(node, ts).elementType();
  return node.kind == Tree::CONSTANT || node.kind == Tree::CAST ? node.type : leftmostType(node.args[0], ts);
}

// The other operand of x*1, x/1, x+0, x-0 or pow(x, 1), which the optimizer replaces by a cast.
const Tree *identityOperand(const Tree &node) {
  if (node.kind != Tree::BINARY) return nullptr;
  const bool commutes = is(node, B::ADD) || is(node, B::MULTIPLY);
  if (!commutes && !is(node, B::SUBTRACT) && !is(node, B::DIVIDE) && !is(node, B::POWER)) return nullptr;
  const double identity = is(node, B::ADD) || is(node, B::SUBTRACT) ? 0 : 1;
  if (equals(node.args[1], identity)) return &node.args[0];
  return commutes && equals(node.args[0], identity) ? &node.args[1] : nullptr;
}

int rightNesting(const Tree &node) {
  int depth = 0;
  for (const Tree &arg : node.args)
    depth = std::max(depth, rightNesting(arg) + (node.kind == Tree::BINARY && &arg == &node.args[1]));
  return depth;
}

void adopt(Tree &node, Type type) {
  node.type = type;
  for (Tree &arg : node.args) adopt(arg, type);
}

// Sets the type of every node. A tree of constants has none until it adopts that of the operand beside it.
std::optional<Type> inferTypes(Tree &node, const Tensors &ts) {
  if (node.kind == Tree::CONSTANT) return {};
  if (node.kind == Tree::PLACEHOLDER) return node.type = tensorOf(node, ts).elementType();
  const bool selects = node.kind == Tree::SELECT;
  if (selects && inferTypes(node.args[2], ts) != BOOL)
    throw poplibs_error("The condition of Select, its last operand, must be bool");
  Tree &first = node.args[0], &second = node.args[node.args.size() > 1];
  const auto a = inferTypes(first, ts), b = &first == &second ? a : inferTypes(second, ts);
  if (a && b && a != b) throw poplibs_error("Operand types differ: " + a->toString() + " and " + b->toString());
  auto type = a ? a : b;
  if (!type && selects && first.kind == Tree::CONSTANT && second.kind == Tree::CONSTANT && first.type == second.type)
    type = first.type;
  if (!type) {
    if (selects || node.kind == Tree::CAST || opOf(node).returnsBool)
      throw poplibs_error("Could not infer the type of a constant");
    return {};
  }
  if (!a) adopt(first, *type);
  if (!b) adopt(second, *type);
  if (node.kind == Tree::CAST) return node.type;
  if (selects) return node.type = *type;
  if (!(opOf(node).accepts & (isReal(*type) ? REALS : *type == INT ? INTS : BOOLS)))
    throw poplibs_error("popops has no vertex for this op on " + type->toString());
  return node.type = opOf(node).returnsBool ? BOOL : *type;
}

void checkOptimizer(const Tree &original, const Tree &typed, const Tensors &ts) {
  if (const Tree *operand = identityOperand(original); operand && leftmostType(*operand, ts) != typed.type)
    throw poplibs_error("Trap: the optimizer turns this identity into a cast to the wrong type");
  for (std::size_t i = 0; i < typed.args.size(); ++i) checkOptimizer(original.args[i], typed.args[i], ts);
}

bool printsAsInvalidCpp(const Tree &node) {
  char text[32];
  std::snprintf(text, sizeof text, "%.9g", node.value);
  return node.kind == Tree::CONSTANT && node.type == FLOAT && std::strchr(text, 'e') && !std::strchr(text, '.');
}

// A codelet's vectors are as narrow as those of its narrowest type, and only the reals have any.
bool preventsVectors(const Tree &node) { return !isReal(node.type) || node.kind == Tree::CAST || is(node, U::ERF); }

Values evaluate(const Tree &node, const std::vector<Values> &inputs, std::size_t size) {
  if (node.kind == Tree::PLACEHOLDER) return inputs[node.code - 1];
  if (node.kind == Tree::CONSTANT) return Values(size, roundTo(node.type, node.value));
  std::vector<Values> args;
  for (const Tree &arg : node.args) args.push_back(evaluate(arg, inputs, size));
  const Op *op = node.kind == Tree::UNARY || node.kind == Tree::BINARY ? &opOf(node) : nullptr;
  const bool wraps = node.type == INT && is(node, B::MULTIPLY); // The product may not fit a double.
  Values result(size);
  for (std::size_t i = 0; i < size; ++i) {
    const double a = args[0][i], b = args[args.size() > 1][i];
    if (wraps) result[i] = std::int32_t(std::int64_t(a) * std::int64_t(b));
    else result[i] = roundTo(node.type, op ? op->apply(a, b) : node.kind == Tree::CAST || args[2][i] ? a : b);
  }
  return result;
}

// A checked call of map or mapInPlace.
struct Call {
  Tree tree;
  Tensors ts;
  bool isOneCodelet;
  int operations;
  Shape shape;

  Call(const Tree &original, const Tensors &tensors, const OptionFlags &options) : tree(original), ts(tensors) {
    bool optimizes = true, generates = true;
    for (const auto &[name, value] : options) {
      if (value != "true" && value != "false") throw poplibs_error("Invalid value for the option " + name);
      if (name == "enableExpressionOptimizations") optimizes = value == "true";
      else if (name == "enableGenerateCodelet") generates = value == "true";
      else throw poplibs_error("Unknown option " + name);
    }
    if (!inferTypes(tree, ts)) throw poplibs_error("Could not infer the type of a constant");
    if (optimizes) {
      if (rightNesting(tree) > 16) throw poplibs_error("Trap: the optimizer's time doubles with each right nesting");
      checkOptimizer(original, tree, ts);
    }
    operations = count(tree, [](const Tree &node) { return !node.args.empty(); });
    const Tensor &largest = *std::max_element(ts.begin(), ts.end(), [](const Tensor &a, const Tensor &b) {
      return std::pair(a.numElements() != 1, a.rank()) < std::pair(b.numElements() != 1, b.rank());
    });
    isOneCodelet = generates && operations > 1 &&
                   !count(tree, [](const Tree &node) { return !std::isfinite(node.value); }) &&
                   std::all_of(ts.begin(), ts.end(), [&](const Tensor &t) {
                     return !t.containsAliases() && (t.numElements() == 1 || t.shape() == largest.shape());
                   });
    if (isOneCodelet) checkCodelet(original);
    // Trap: a codelet's result has the shape of the inputs that have several elements, whatever the others' ranks.
    shape = isOneCodelet ? largest.shape() : broadcastShape();
  }

  void checkCodelet(const Tree &original) const {
    if (count(tree, [](const Tree &node) { return is(node, U::RELU); }))
      throw poplibs_error("Trap: the codelet generator does not know RELU");
    if (count(original, printsAsInvalidCpp)) throw poplibs_error("Trap: a constant is printed as invalid C++");
    if (count(tree, [](const Tree &node) { return is(node, B::REMAINDER) && isReal(node.type); }))
      throw poplibs_error("Trap: the generated remainder does not take vectors of reals");
  }

  Shape broadcastShape() const {
    Tensor common = Access::create(BOOL, {});
    count(tree, [&](const Tree &node) {
      if (node.kind != Tree::PLACEHOLDER) return false;
      Tensor t = tensorOf(node, ts);
      poputil::broadcastToMatch(common, t);
      return true;
    });
    return common.shape();
  }

  void addTo(program::Sequence &program, const Tensor &out, const std::string &name) const {
    const auto codelet = count(tree, preventsVectors) ? " scalar codelet" : " codelet";
    const auto how = isOneCodelet ? codelet : operations > 1 ? " unfused" : " vertex";
    Access::add(program, {name + how, ts, out, [call = *this] { return call.run(); }});
  }

  Values run() const {
    std::vector<Values> inputs;
    for (std::size_t i = 0; i < ts.size(); ++i) {
      Tensor t = ts[i].numElements() == 1 ? ts[i].reshape({}) : ts[i];
      if (count(tree, [&](const Tree &node) { return node.kind == Tree::PLACEHOLDER && node.code == int(i + 1); }))
        poputil::broadcastToMatch(t, shape);
      inputs.push_back(Access::read(t));
    }
    return evaluate(tree, inputs, product(shape));
  }
};

// Without a codelet, the work is done in place along the leftmost path, if that ends in _1.
bool castsInPlace(const Tree &node, bool underCast = false) {
  if (node.args.empty()) return underCast && node.kind == Tree::PLACEHOLDER && node.code == 1;
  return castsInPlace(node.args[0], underCast || node.kind == Tree::CAST);
}

} // namespace

Tensor map(Graph &, const expr::Expr &expression, const Tensors &ts, program::Sequence &program, const DebugContext &,
           const OptionFlags &options) {
  const Call call(expression.standInTree(), ts, options);
  const Tensor out = Access::create(call.tree.type, call.shape);
  call.addTo(program, out, "map");
  return out;
}

void mapInPlace(Graph &, const expr::Expr &expression, const Tensors &ts, program::Sequence &program,
                const DebugContext &, const OptionFlags &options) {
  const Call call(expression.standInTree(), ts, options);
  if (ts[0].elementType() != call.tree.type || ts[0].shape() != call.shape)
    throw poplibs_error("The first tensor of mapInPlace must have the result's type and shape");
  if (!call.isOneCodelet && castsInPlace(call.tree))
    throw poplibs_error("Trap: without a codelet, mapInPlace loses a result that passes through a cast");
  call.addTo(program, ts[0], "mapInPlace");
}

void castWithOutput(Graph &, const Tensor &source, const Tensor &destination, program::Sequence &program,
                    const DebugContext &) {
  if (source.shape() != destination.shape()) throw poplibs_error("A cast's tensors must have one shape");
  Access::add(program, {"cast in place", {source}, destination, [=] { return Access::read(source); }});
}

} // namespace popops
