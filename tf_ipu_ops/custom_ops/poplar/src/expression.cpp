#include "expression.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <map>
#include <poputil/exceptions.hpp>
#include <sstream>
#include <utility>

namespace tf_ipu_ops {
namespace {

namespace pe = popops::expr;
using Unary = pe::UnaryOpType;
using Binary = pe::BinaryOpType;

// A tree repeats what a formula shares, so it can be exponentially larger. The Python side splits well before this.
constexpr std::size_t maxOperations = 1024;

// There is no RELU here: the codelet generator throws on it.
const std::map<std::string, Unary> unaryOps = {
    {"neg", Unary::NEGATE},      {"abs", Unary::ABSOLUTE},
    {"floor", Unary::FLOOR},     {"ceil", Unary::CEIL},
    {"exp", Unary::EXPONENT},    {"expm1", Unary::EXPONENT_MINUS_ONE},
    {"log", Unary::LOGARITHM},   {"log1p", Unary::LOGARITHM_ONE_PLUS},
    {"sin", Unary::SIN},         {"cos", Unary::COS},
    {"tan", Unary::TAN},         {"asin", Unary::ASIN},
    {"tanh", Unary::TANH},       {"sigmoid", Unary::SIGMOID},
    {"sqrt", Unary::SQRT},       {"erf", Unary::ERF},
    {"not", Unary::LOGICAL_NOT},
};

// MAXIMUM and MINIMUM drop NaN, so "maximum" and "minimum" arrive only for integers.
const std::map<std::string, Binary> binaryOps = {
    {"add", Binary::ADD},         {"sub", Binary::SUBTRACT},       {"mul", Binary::MULTIPLY},
    {"div", Binary::DIVIDE},      {"fmod", Binary::REMAINDER},     {"pow", Binary::POWER},
    {"maximum", Binary::MAXIMUM}, {"minimum", Binary::MINIMUM},    {"atan2", Binary::ATAN2},
    {"lt", Binary::LESS_THAN},    {"le", Binary::LESS_THAN_EQUAL}, {"eq", Binary::EQUAL},
    {"ne", Binary::NOT_EQUAL},    {"and", Binary::LOGICAL_AND},    {"or", Binary::LOGICAL_OR},
    {"fmax", Binary::MAXIMUM},    {"fmin", Binary::MINIMUM},
};

// Whether a constant can be written into a codelet. One that is not finite prevents the codelet, and one whose nine
// digits have an exponent but no point is printed like 1e+09.f, which is not C++.
bool isPrintable(const Node &constant) {
  if (constant.type == poplar::BOOL || constant.type == poplar::INT) return constant.type == poplar::INT;
  const float value = static_cast<float>(constant.value);
  std::ostringstream stream;
  stream << std::setprecision(9) << value;
  const std::string text = stream.str();
  return std::isfinite(value) && (text.find('e') == std::string::npos || text.find('.') != std::string::npos);
}

struct TreeBuilder {
  const Formula &formula;
  const std::function<bool(std::size_t)> &isTensor;
  std::vector<std::size_t> operands;
  std::size_t operations;

  // popops gives a constant the type of the operand beside it. One that `standsAlone` has none to take.
  pe::Any build(std::size_t index, bool standsAlone) {
    const Node &node = formula.nodes[index];
    if (isTensor(index)) return placeholder(index);
    if (node.op != "const") return operation(node);
    if (standsAlone || !isPrintable(node)) return placeholder(index);
    if (node.type == poplar::INT) return pe::Const(static_cast<int>(node.value));
    if (node.type == poplar::HALF) return pe::ConstHalf(static_cast<float>(node.value));
    return pe::Const(static_cast<float>(node.value));
  }

  pe::Any placeholder(std::size_t index) {
    const std::size_t position = std::find(operands.begin(), operands.end(), index) - operands.begin();
    if (position == operands.size()) operands.push_back(index);
    return pe::PlaceHolder(static_cast<unsigned>(position + 1));
  }

  bool isConstant(std::size_t index) const { return formula.nodes[index].op == "const"; }

  pe::Any operation(const Node &node) {
    if (++operations > maxOperations) throw poputil::poplibs_error("tf_ipu_ops: the expression is too large");
    const std::vector<std::size_t> &args = node.args;
    if (node.op == "cast" && args.size() == 1) return pe::Cast(build(args[0], true), node.type);
    if (unaryOps.count(node.op) && args.size() == 1) return pe::UnaryOp(unaryOps.at(node.op), build(args[0], true));
    if (binaryOps.count(node.op) && args.size() == 2) {
      if (node.op == "div" && node.type != poplar::INT && isConstant(args[0]) && formula.nodes[args[0]].value == 1)
        return pe::UnaryOp(Unary::INVERSE, build(args[1], true));
      const pe::Any lhs = build(args[0], isConstant(args[1]));
      return pe::BinaryOp(binaryOps.at(node.op), lhs, build(args[1], false));
    }
    if (node.op == "select" && args.size() == 3) {
      const pe::Any ifTrue = build(args[1], false), ifFalse = build(args[2], false);
      return pe::Select(ifTrue, ifFalse, build(args[0], true));
    }
    throw poputil::poplibs_error("tf_ipu_ops: popops has no '" + node.op + "' of " + std::to_string(args.size()) +
                                 " operands");
  }
};

} // namespace

Expression buildExpression(const Formula &formula, std::size_t root, const std::function<bool(std::size_t)> &isTensor,
                           std::vector<std::size_t> operands) {
  TreeBuilder builder{formula, isTensor, std::move(operands), 0};
  const pe::Any tree = builder.build(root, true);
  return {tree, builder.operands, builder.operations};
}

} // namespace tf_ipu_ops
