// Loads and calls a custom op as Graphcore's TensorFlow plugin does, and also checks what that takes on trust.
#include "plugin.hpp"
#include "access.hpp"

#include <cmath>
#include <cstdint>
#include <dlfcn.h>
#include <mutex>
#include <poputil/Broadcast.hpp>
#include <sstream>
#include <utility>

using namespace poplar;

namespace {

using Tensors = std::vector<Tensor>;
using Text = const std::string &;
using Forward = program::Program (*)(Graph &, const Tensors &, Tensors &, Text, Text);
using Gradient = program::Program (*)(Graph &, std::int64_t, const Tensors &, const Tensors &, const Tensors &,
                                      Tensors &, Text, Text);
using Metadata = void (*)(std::vector<std::int64_t> &, std::vector<std::int64_t> &,
                          std::map<std::int64_t, std::int64_t> &, bool &, bool &, bool &, std::uint32_t);

std::mutex mutex;
std::string runLog;
thread_local std::string reply;

void require(bool condition, Text message) {
  if (!condition) throw std::runtime_error(message);
}

Tensors declare(const char *lines) {
  static const std::map<std::string, Type> types = {{"float", FLOAT}, {"half", HALF}, {"int32", INT}, {"bool", BOOL}};
  Tensors tensors;
  std::istringstream stream(lines);
  for (std::string line, dtype, storage; std::getline(stream, line);) {
    std::istringstream words(line);
    words >> dtype >> storage;
    Shape shape;
    for (std::size_t size; words >> size;) shape.push_back(size);
    require(types.count(dtype), "The IPU has no dtype " + dtype);
    Tensor t = Access::create(types.at(dtype), storage == "broadcast" ? Shape{} : shape);
    poputil::broadcastToMatch(t, shape);
    Access::variable(t).isConstant = storage == "constant";
    tensors.push_back(t);
  }
  return tensors;
}

double decodeHalf(std::uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                                          : std::ldexp(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
  return bits >> 15 ? -magnitude : magnitude;
}

std::uint16_t encodeHalf(double value) {
  const int sign = std::signbit(value) << 15;
  if (!std::isfinite(value)) return sign | (std::isnan(value) ? 0x7e00 : 0x7c00);
  const int exponent = value ? std::max(std::ilogb(value), -14) : -14;
  return sign | (((exponent + 14) << 10) + int(std::ldexp(std::fabs(value), 10 - exponent)));
}

void load(const Tensor &t, const void *data) {
  const Type type = t.elementType();
  Values values(t.numElements());
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (type == FLOAT) values[i] = static_cast<const float *>(data)[i];
    else if (type == HALF) values[i] = decodeHalf(static_cast<const std::uint16_t *>(data)[i]);
    else if (type == INT) values[i] = static_cast<const std::int32_t *>(data)[i];
    else values[i] = static_cast<const bool *>(data)[i];
  }
  Access::write(t, values);
}

void store(const Tensor &t, void *data) {
  const Type type = t.elementType();
  const Values values = Access::read(t);
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (type == FLOAT) static_cast<float *>(data)[i] = values[i];
    else if (type == HALF) static_cast<std::uint16_t *>(data)[i] = encodeHalf(values[i]);
    else if (type == INT) static_cast<std::int32_t *>(data)[i] = values[i];
    else static_cast<bool *>(data)[i] = values[i];
  }
}

bool overlap(const Tensor &a, const Tensor &b) { return &Access::variable(a) == &Access::variable(b); }

struct UserOp {
  std::string symbol;
  Tensors inputs, outputs;
  program::Program program;
  std::map<std::int64_t, std::int64_t> aliasing;
  std::vector<std::int64_t> allocating, replicaIdentical;
  bool isElementwise = false, isStateless = false, isHashable = false;

  // Reads the metadata, and returns the builder.
  void *load(const char *path, std::size_t inputCount) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) throw std::runtime_error(dlerror());
    const auto *level = static_cast<std::int32_t *>(dlsym(library, "custom_op_api_level"));
    require(level && *level == 5, "The API level is " + std::to_string(level ? *level : 0) + ", expected 5");
    void *builder = dlsym(library, symbol.c_str());
    require(builder, "Undefined symbol " + symbol);
    if (const auto metadata = reinterpret_cast<Metadata>(dlsym(library, (symbol + "_metadata").c_str())))
      metadata(allocating, replicaIdentical, aliasing, isElementwise, isStateless, isHashable, inputCount);
    require(allocating.empty() || dlsym(library, (symbol + "_allocator").c_str()),
            "The op has allocating indices, but no allocator");
    return builder;
  }

  // Graphcore's compiler takes an elementwise op of two operands for a binary one. An operand that has no layout yet,
  // such as an argument, a variable or a scalar constant, becomes a clone of the other. Any operand here may be such.
  void checkForwardAllocation() {
    if (!isElementwise || inputs.size() != 2) return;
    const Shape declared = inputs[1].shape(), cloned = inputs[0].shape();
    require(cloned == declared,
            "An operand has mismatched Poplar " + toString(cloned) + " and XLA " + toString(declared) + " shapes");
  }

  void build(void *builder, Text attributes, int gradientSize, int gradientIndex) {
    Graph graph;
    if (!gradientSize) {
      program = Forward(builder)(graph, inputs, outputs, attributes, symbol);
      return;
    }
    // TensorFlow orders a gradient's operands as gradients, outputs, inputs. Its builder takes inputs before outputs.
    const auto ys = inputs.begin() + gradientSize, xs = ys + gradientSize;
    program = Gradient(builder)(graph, gradientIndex, {inputs.begin(), ys}, {xs, inputs.end()}, {ys, xs}, outputs,
                                attributes, symbol);
  }

  void checkOutputs(const Tensors &declared) {
    require(outputs.size() >= declared.size(), "Too few outputs");
    outputs.resize(declared.size());
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      require(outputs[i].elementType() == declared[i].elementType(), "An output has the wrong type");
      require(outputs[i].shape() == declared[i].shape(),
              "An output has the shape " + toString(outputs[i].shape()) + ", not " + toString(declared[i].shape()));
      require(!isElementwise || outputs[i].shape() == inputs.at(0).shape(),
              "The op claims to be elementwise, but an output lacks the shape of input 0");
    }
  }

  void checkAliasing() {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const auto alias = aliasing.find(i);
      if (alias != aliasing.end()) {
        require(overlap(inputs[i], outputs.at(alias->second)) || !inputs[i].isParallelWriteable(),
                "An input was declared aliased, but is not the output");
        continue;
      }
      for (const auto &step : Access::steps(program))
        require(!overlap(step.writes, inputs[i]), "The op writes to an input that was not declared aliased");
      for (const Tensor &output : outputs)
        require(!overlap(output, inputs[i]), "The op returns an input that was not declared aliased");
    }
  }

  void checkTiles() {
    Tensors used = outputs;
    for (const auto &step : Access::steps(program)) {
      used.insert(used.end(), step.reads.begin(), step.reads.end());
      used.push_back(step.writes);
    }
    for (const Tensor &t : used) require(Access::variable(t).isMapped, "A tensor has no tile mapping");
  }
};

} // namespace

void *plugin_compile(const char *library, const char *symbol, const char *attributes, const char *inputs,
                     const char *outputs, int gradient_size, int gradient_index) {
  try {
    auto op = std::make_unique<UserOp>();
    op->symbol = symbol;
    op->inputs = declare(inputs);
    void *builder = op->load(library, op->inputs.size());
    op->checkForwardAllocation();
    op->build(builder, attributes, gradient_size, gradient_index);
    op->checkOutputs(declare(outputs));
    op->checkAliasing();
    op->checkTiles();
    return op.release(); // Compiled programs refer to it for as long as the process lasts.
  } catch (const std::exception &error) {
    reply = std::string("[Build graph] ") + error.what();
    return nullptr;
  }
}

const char *plugin_error() { return reply.c_str(); }

bool plugin_is_stateless(void *op) { return static_cast<UserOp *>(op)->isStateless; }

int plugin_count_replica_identical(const char *library, const char *symbol, int input_count) {
  UserOp op;
  op.symbol = symbol;
  op.load(library, input_count);
  return op.replicaIdentical.size();
}

void plugin_run(void *handle, const void *const *inputs, void *const *outputs) {
  const std::lock_guard lock(mutex);
  UserOp &op = *static_cast<UserOp *>(handle);
  for (std::size_t i = 0; i < op.inputs.size(); ++i) load(op.inputs[i], inputs[i]);
  std::string steps;
  for (const auto &step : Access::steps(op.program)) {
    Access::write(step.writes, step.compute());
    steps += (steps.empty() ? "" : ",") + step.description;
  }
  for (std::size_t i = 0; i < op.outputs.size(); ++i) store(op.outputs[i], outputs[i]);
  runLog += op.symbol + "|" + (op.isElementwise ? "elementwise " : "") + (op.isStateless ? "stateless " : "") +
            (op.isHashable ? "hashable " : "") + (op.aliasing.empty() ? "" : "aliased") + "|" + steps + "\n";
}

const char *plugin_take_log() {
  const std::lock_guard lock(mutex);
  reply = std::exchange(runLog, "");
  return reply.c_str();
}
