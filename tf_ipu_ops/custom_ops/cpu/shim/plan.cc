#include "plan.h"

#include <array>
#include <cstring>
#include <random>

#include "tensorflow/core/framework/attr_value.pb.h"
#include "tensorflow/core/platform/hash.h"

namespace ipu {
namespace {

using Digest = std::array<uint64_t, 2>;
constexpr size_t kSealBytes = sizeof(Digest);

Digest Seal(absl::string_view words) {
  static const Digest secret = [] {
    std::random_device random;
    std::uniform_int_distribution<uint64_t> bits;
    return Digest{bits(random), bits(random)};
  }();
  return {tensorflow::Hash64(words.data(), words.size(), secret[0]),
          tensorflow::Hash64(words.data(), words.size(), secret[1])};
}

class Reader {
 public:
  explicit Reader(const int64_t* words) : next_(words) {}

  template <class... Fields>
  void operator()(Fields&... fields) {
    (Read(fields), ...);
  }

 private:
  void Read(int64_t& x) { x = *next_++; }
  template <class T>
  void Read(std::vector<T>& items) {
    int64_t count;
    Read(count);
    items.resize(count);
    for (T& item : items) Read(item);
  }
  void Read(Size::Term& x) { (*this)(x.coefficient, x.symbols); }
  void Read(Size& x) { (*this)(x.constant, x.terms); }
  void Read(Signature& x) { (*this)(x.dtype, x.flat, x.shape, x.values); }
  void Read(Slot& x) { (*this)(x.kind, x.dtype, x.size, x.source); }
  void Read(Result& x) { (*this)(x.slot, x.shape); }
  void Read(Operand& x) { (*this)(x.slot, x.offset, x.strides); }
  void Read(Step& x) { (*this)(x.address, x.operands, x.parameters); }
  void Read(Phase& x) {
    (*this)(x.grid, x.cycles, x.block, x.granule, x.chunks_symbol, x.chunks_per_thread, x.scratch, x.allocate,
            x.release, x.checks, x.prologue, x.steps);
  }

  const int64_t* next_;
};

}  // namespace

absl::Status ParsePlan(absl::string_view sealed, Plan* plan) {
  if (sealed.size() > kSealBytes) {
    const absl::string_view words = sealed.substr(0, sealed.size() - kSealBytes);
    const Digest seal = Seal(words);
    tensorflow::AttrValue::ListValue list;
    if (std::memcmp(&seal, sealed.data() + words.size(), kSealBytes) == 0 &&
        list.ParseFromArray(words.data(), words.size())) {
      Reader read(list.i().data());
      read(plan->symbols, plan->arena_bytes, plan->inputs, plan->variables, plan->slots, plan->phases, plan->outputs,
           plan->assigned, plan->constants);
      return absl::OkStatus();
    }
  }
  return absl::InvalidArgumentError(
      "The `kernel` attribute is malformed, or was made by another process. Store the original function or model "
      "instead of an optimized graph, and call tf_ipu_ops.enable() where it is loaded.");
}

}  // namespace ipu

extern "C" __attribute__((visibility("default"))) void ipu_seal(const char* words, int64_t size, char* seal) {
  const ipu::Digest digest = ipu::Seal({words, static_cast<size_t>(size)});
  std::memcpy(seal, &digest, sizeof digest);
}
