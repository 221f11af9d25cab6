// Stand-in for Poplar's graph.
#pragma once

#include <initializer_list>
#include <map>
#include <poplar/Program.hpp>
#include <poplar/Tensor.hpp>

namespace poplar {

class OptionFlags {
public:
  OptionFlags() = default;
  OptionFlags(std::initializer_list<std::pair<const std::string, std::string>> &&list) : flags(list) {}
  auto begin() const { return flags.begin(); }
  auto end() const { return flags.end(); }

private:
  std::map<std::string, std::string> flags;
};

class Graph {
public:
  // New variables and constants have no tile until they are given one. A clone has its model's.
  Tensor addVariable(const Type &, const std::vector<std::size_t> &shape, const DebugContext & = {});
  template <typename T>
  Tensor addConstant(const Type &type, const std::vector<std::size_t> &shape, T value, const DebugContext & = {}) {
    return constant(type, shape, value);
  }
  Tensor clone(const Type &, const Tensor &, const DebugContext & = {});
  void setTileMapping(const Tensor &, unsigned tile);

private:
  Tensor constant(const Type &, const std::vector<std::size_t> &shape, double value);
};

} // namespace poplar
