// Custom ops that each break one rule, and a few that keep them, to show that the stand-in tells the two apart.
#include <cmath>
#include <cstdint>
#include <popnn/NonLinearity.hpp>
#include <popops/ElementWise.hpp>

using namespace poplar;
using namespace popops::expr;
using Tensors = std::vector<Tensor>;
using Text = const std::string &;

#if API_LEVEL
std::int32_t custom_op_api_level = API_LEVEL;
#endif

#define OP(name, ...)                                                                                                  \
  extern "C" program::Program name(Graph &g, const Tensors &in, Tensors &out, Text, Text) {                            \
    program::Sequence p;                                                                                               \
    __VA_ARGS__;                                                                                                       \
    return p;                                                                                                          \
  }
#define MAP(name, ...) OP(name, out = {popops::map(g, __VA_ARGS__, in, p)})
#define METADATA(name, ...)                                                                                            \
  extern "C" void name##_metadata(std::vector<std::int64_t> &allocating, std::vector<std::int64_t> &identical,         \
                                  std::map<std::int64_t, std::int64_t> &aliasing, bool &elementwise, bool &, bool &,   \
                                  std::uint32_t) {                                                                     \
    __VA_ARGS__;                                                                                                       \
  }
#define IN_PLACE(name, ...)                                                                                            \
  OP(name, __VA_ARGS__; out = {in[0]})                                                                                 \
  METADATA(name, aliasing[0] = 0)

namespace {
const PlaceHolder _1(1), _2(2);
const auto relu = popnn::NonLinearityType::RELU;
BinaryOp add(const Expr &a, const Expr &b) { return {BinaryOpType::ADD, a, b}; }
BinaryOp mul(const Expr &a, const Expr &b) { return {BinaryOpType::MULTIPLY, a, b}; }
BinaryOp less(const Expr &a, const Expr &b) { return {BinaryOpType::LESS_THAN, a, b}; }
Any nested(int depth) { return depth ? Any(add(_1, nested(depth - 1))) : Any(_1); }
} // namespace

MAP(Sum, add(_1, _2))
MAP(SumOfThree, add(add(_1, _2), _2))
MAP(Max, BinaryOp(BinaryOpType::MAXIMUM, _1, _2))
MAP(Smaller, Select(_1, _2, less(_1, _2)))
MAP(LoneRelu, UnaryOp(UnaryOpType::RELU, _1))
IN_PLACE(SumInPlace, popops::mapInPlace(g, add(_1, _2), in, p))
IN_PLACE(ReluInPlace, popnn::nonLinearityInPlace(g, relu, in[0], p))
OP(Relu, out = {popnn::nonLinearity(g, relu, in[0], p)})
OP(IdenticalRelu, out = {popnn::nonLinearity(g, relu, in[0], p)})
METADATA(IdenticalRelu, identical = {0})
MAP(WidenedSum, Cast(add(_1, _2), FLOAT))
OP(ReluGradient, out = {popnn::nonLinearityInputGradient(g, relu, in[0], in[1], p)})

// Returns 100 dy + 10 x + y, which shows the order in which they arrive.
extern "C" program::Program Relu_grad(Graph &g, int, const Tensors &dy, const Tensors &x, const Tensors &y,
                                      Tensors &out, Text, Text) {
  program::Sequence p;
  const auto digits = add(mul(add(mul(_1, Const(10.0f)), _2), Const(10.0f)), PlaceHolder(3));
  out = {popops::map(g, digits, {dy[0], x[0], y[0]}, p)};
  return p;
}

program::Program Mangled(Graph &, const Tensors &, Tensors &, Text, Text) { return program::Sequence(); }
OP(NoOutput, )
MAP(ReturnsBool, less(_1, _2))
OP(WritesInput, popops::mapInPlace(g, add(_1, _2), in, p); out = {popops::map(g, _1, in, p)})
OP(ReturnsInput, out = {in[0]})
MAP(FalseAlias, add(_1, _2))
METADATA(FalseAlias, aliasing[0] = 0)
MAP(FalseElementwise, add(_1, _2))
METADATA(FalseElementwise, elementwise = true)
MAP(NoAllocator, add(_1, _2))
METADATA(NoAllocator, allocating = {0})
OP(Unmapped, out = {popops::map(g, add(_1, _2), {in[0], g.addConstant(FLOAT, {}, 1.0f)}, p)})
MAP(ZeroBased, add(PlaceHolder(0), _1))
MAP(ConditionFirst, Select(less(_1, _2), _1, _2))
MAP(UntypedConstant, add(_1, Cast(Const(1.0f), FLOAT)))
MAP(Tanh, UnaryOp(UnaryOpType::TANH, _1))
OP(UnknownOption, out = {popops::map(g, add(_1, _2), in, p, {}, {{"fast", "true"}})})

MAP(FusedRelu, UnaryOp(UnaryOpType::RELU, add(_1, _2)))
MAP(Billion, mul(add(_1, _2), Const(1e9f)))
IN_PLACE(CastInPlace, popops::mapInPlace(g, Cast(add(Cast(_1, FLOAT), Const(INFINITY)), HALF), in, p))
MAP(TimesOne, mul(add(Const(2.0f), _1), Const(1.0f)))
MAP(DeepOnTheRight, nested(40))
MAP(FusedRemainder, BinaryOp(BinaryOpType::REMAINDER, add(_1, _2), _2))
