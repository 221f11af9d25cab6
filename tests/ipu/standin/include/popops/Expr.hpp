// Stand-in for popops expressions: trees, whose nodes copy their operands.
#pragma once

#include <memory>
#include <poplar/Tensor.hpp>

namespace popops::expr {

enum class UnaryOpType {
  ABSOLUTE, ASIN, BITWISE_NOT, CEIL, COS, ERF, EXPONENT, EXPONENT_MINUS_ONE, FLOOR, INVERSE, LOGARITHM,
  LOGARITHM_ONE_PLUS, LOGICAL_NOT, NEGATE, RELU, SIGMOID, SIN, SQRT, TAN, TANH,
};
enum class BinaryOpType {
  ADD, ATAN2, BITWISE_AND, BITWISE_OR, BITWISE_XOR, DIVIDE, EQUAL, LESS_THAN, LESS_THAN_EQUAL, LOGICAL_AND,
  LOGICAL_OR, MAXIMUM, MINIMUM, MULTIPLY, NOT_EQUAL, POWER, REMAINDER, SUBTRACT,
};

struct Tree {
  enum Kind { PLACEHOLDER, CONSTANT, CAST, UNARY, BINARY, SELECT } kind;
  std::vector<Tree> args = {};
  int code = 0; // The placeholder's index, or the op's type.
  poplar::Type type = {};
  double value = 0;
};

// As in PopLibs, an Expr cannot be held by value: use Any or clone().
class Expr {
public:
  virtual ~Expr() = default;
  virtual std::unique_ptr<Expr> clone() const = 0;
  virtual const Tree &standInTree() const = 0;
};

class Node : public Expr {
public:
  std::unique_ptr<Expr> clone() const override { return std::make_unique<Node>(*this); }
  const Tree &standInTree() const override { return tree; }

protected:
  explicit Node(Tree tree) : tree(std::move(tree)) {}

private:
  Tree tree;
};

class Any {
public:
  Any(const Expr &expr) : expr(expr.clone()) {}
  Any(const Any &other) : expr(other.expr->clone()) {}
  Any(Any &&) = default;
  operator Expr &() { return *expr; }
  operator const Expr &() const { return *expr; }

private:
  std::unique_ptr<Expr> expr;
};

struct PlaceHolder : Node {
  PlaceHolder(unsigned index) : Node({Tree::PLACEHOLDER, {}, int(index)}) {}
};

struct Const : Node {
  Const(float value) : Const(poplar::FLOAT, value) {}
  Const(int value) : Const(poplar::INT, value) {}
  Const(bool value) : Const(poplar::BOOL, value) {}

protected:
  Const(poplar::Type type, double value) : Node({Tree::CONSTANT, {}, 0, type, value}) {}
};

struct ConstHalf : Const {
  ConstHalf(float value) : Const(poplar::HALF, value) {}
};

struct Cast : Node {
  Cast(const Expr &a, poplar::Type type) : Node({Tree::CAST, {a.standInTree()}, 0, type}) {}
};

struct UnaryOp : Node {
  UnaryOp(UnaryOpType op, const Expr &a) : Node({Tree::UNARY, {a.standInTree()}, int(op)}) {}
};

struct BinaryOp : Node {
  BinaryOp(BinaryOpType op, const Expr &a, const Expr &b)
      : Node({Tree::BINARY, {a.standInTree(), b.standInTree()}, int(op)}) {}
};

struct Select : Node {
  Select(const Expr &ifTrue, const Expr &ifFalse, const Expr &condition)
      : Node({Tree::SELECT, {ifTrue.standInTree(), ifFalse.standInTree(), condition.standInTree()}}) {}
};

} // namespace popops::expr
