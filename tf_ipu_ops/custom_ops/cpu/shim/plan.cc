#include "plan.h"

#include <sys/mman.h>

#include <array>
#include <cstring>
#include <random>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "keeper.h"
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
  template <class T>
  void Read(T& x) {
    if constexpr (std::is_class_v<T>) {
      x.Fields(*this);
    } else {
      x = static_cast<T>(*next_++);
    }
  }
  template <class T>
  void Read(std::vector<T>& items) {
    items.resize(*next_++);
    for (T& item : items) Read(item);
  }

  const int64_t* next_;
};

absl::Status Map(const std::string& image, Plan* plan) {
  const size_t size = image.size() + 1;
  auto* memory = static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (memory == MAP_FAILED) return absl::ErrnoToStatus(errno, "No memory for generated code");
  plan->image.reset(memory, [size](char* start) { munmap(start, size); });
  std::memcpy(memory, image.data(), image.size());
  __builtin___clear_cache(memory, memory + size);
  if (mprotect(memory, size, PROT_READ | PROT_EXEC)) return absl::ErrnoToStatus(errno, "Generated code may not run");
  return absl::OkStatus();
}

absl::Status Unseal(absl::string_view sealed, absl::string_view attribute, tensorflow::AttrValue::ListValue* list) {
  if (sealed.size() > kSealBytes) {
    const absl::string_view words = sealed.substr(0, sealed.size() - kSealBytes);
    const Digest seal = Seal(words);
    if (std::memcmp(&seal, sealed.data() + words.size(), kSealBytes) == 0 &&
        list->ParseFromArray(words.data(), words.size())) {
      return absl::OkStatus();
    }
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "The `", attribute, "` attribute is malformed, or was made by another process. Store the original function or "
      "model instead of an optimized graph, and call tf_ipu_ops.enable() where it is loaded."));
}

}  // namespace

absl::Status ParsePlan(absl::string_view sealed, Plan* plan) {
  tensorflow::AttrValue::ListValue list;
  TF_RETURN_IF_ERROR(Unseal(sealed, "kernel", &list));
  std::memcpy(&plan->id, sealed.data() + sealed.size() - sizeof plan->id, sizeof plan->id);
  int64_t resident;  // The address of an image that stays mapped, or else 0 and the image follows.
  Reader(list.i().data())(resident, static_cast<PlanRecord&>(*plan));
  for (size_t i = 0; i < plan->preparations.size(); ++i) plan->keepers.push_back(std::make_shared<Keeper>());
  if (!resident) return Map(list.s(0), plan);
  plan->image.reset(reinterpret_cast<const char*>(resident), [](const char*) {});
  return absl::OkStatus();
}

absl::Status ParseRoutine(absl::string_view sealed, Routine* routine, std::string* nodes,
                          std::shared_ptr<const char>* code) {
  tensorflow::AttrValue::ListValue list;
  TF_RETURN_IF_ERROR(Unseal(sealed, "routine", &list));
  Reader(list.i().data())(*routine);
  *nodes = list.s(0);
  Plan mapped;
  if (!list.s(1).empty()) TF_RETURN_IF_ERROR(Map(list.s(1), &mapped));
  *code = mapped.image;
  return absl::OkStatus();
}

}  // namespace ipu

extern "C" __attribute__((visibility("default"))) void ipu_seal(const char* words, int64_t size, char* seal) {
  const ipu::Digest digest = ipu::Seal({words, static_cast<size_t>(size)});
  std::memcpy(seal, &digest, sizeof digest);
}
