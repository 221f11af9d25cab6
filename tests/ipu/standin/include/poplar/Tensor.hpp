// Stand-in for Poplar's types and tensors. A tensor is a view: a variable, and the offset of each element in it.
#pragma once

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace poplar {

struct poplar_error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Type {
public:
  constexpr Type() = default;
  constexpr explicit Type(int id) : id(id) {}
  bool operator==(const Type &other) const { return id == other.id; }
  bool operator!=(const Type &other) const { return id != other.id; }
  std::string toString() const;

private:
  int id = 0;
};

inline constexpr Type BOOL{1}, INT{2}, HALF{3}, FLOAT{4};

struct Variable;

class Tensor {
public:
  Type elementType() const;
  std::vector<std::size_t> shape() const { return dims; }
  unsigned rank() const { return dims.size(); }
  std::size_t numElements() const { return offsets.size(); }
  Tensor reshape(const std::vector<std::size_t> &shape) const;
  Tensor broadcast(unsigned times, unsigned axis) const;
  bool containsAliases() const;
  bool containsConstant() const;
  bool isParallelWriteable() const { return !containsAliases() && !containsConstant(); }

private:
  friend struct Access;
  std::shared_ptr<Variable> variable;
  std::vector<std::size_t> dims, offsets;
};

} // namespace poplar
