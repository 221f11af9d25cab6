// Stand-in for Poplar's control programs. Nothing is computed until the plugin runs one.
#pragma once

#include <functional>
#include <poplar/Tensor.hpp>

namespace poplar {

struct DebugContext {
  DebugContext(std::string = "") {}
  DebugContext(const char *) {}
};

struct Access;

namespace program {

class Program {
protected:
  friend struct poplar::Access;
  friend class Sequence;
  struct Step {
    std::string description;
    std::vector<Tensor> reads;
    Tensor writes;
    std::function<std::vector<double>()> compute;
  };
  std::vector<Step> steps;
};

class Sequence : public Program {
public:
  void add(const Program &program) { steps.insert(steps.end(), program.steps.begin(), program.steps.end()); }
};

class Copy : public Program {
public:
  Copy(Tensor source, Tensor destination, bool dontOutline = false, const DebugContext & = {});
};

} // namespace program
} // namespace poplar
