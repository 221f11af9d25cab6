// Keeps a tensor that was prepared from weights for as long as they are unchanged.
//
// TensorFlow copies a tensor before it changes it if anyone else refers to it. So while a reference is
// held, the same buffer means the same values. The same address does not: a new buffer can borrow an array again.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "tensorflow/core/framework/tensor.h"

namespace ipu {

class Keeper {
 public:
  using Tensor = tensorflow::Tensor;
  // A recipe's digest, and then where each source lives: its variable, or else its memory.
  using Key = absl::InlinedVector<int64_t, 8>;

  // All plans that ask with the same key share one tensor, which goes when the last of them does.
  absl::Status Get(const Key& key, absl::Span<const Tensor* const> sources,
                   absl::FunctionRef<absl::Status(Tensor*)> make, Tensor* result) {
    const std::shared_ptr<Kept> kept = Find(key);
    std::lock_guard lock(kept->mutex);
    const auto is_same = [](const Tensor& a, auto* b) { return a.data() == b->data() && a.SharesBufferWith(*b); };
    if (absl::c_equal(kept->sources, sources, is_same)) {
      kept->misses = 0;
      *result = kept->result;
      return absl::OkStatus();
    }
    kept->Clear();
    TF_RETURN_IF_ERROR(make(result));
    // A reference costs each update a copy, so weights that change between all calls are seldom held.
    if (++kept->misses <= kPatience || kept->misses % kRetry == 0) {
      for (const Tensor* source : sources) kept->sources.push_back(*source);
      kept->result = *result;
    }
    return absl::OkStatus();
  }

  // Gives up its share of the tensor.
  void Drop() {
    std::lock_guard lock(mutex_);
    kept_ = nullptr;
  }

  // Frees all that was prepared from the memory at `outdated`, which is about to be changed. That also saves its copy.
  static void Release(absl::Span<const void* const> outdated) {
    std::vector<std::shared_ptr<Kept>> all;  // It outlives the lock, which deleting one takes.
    std::unique_lock registered(registry().mutex);
    for (const auto& entry : registry().entries) all.push_back(entry.second.lock());
    registered.unlock();
    const auto is_outdated = [&](const Tensor& source) { return absl::c_linear_search(outdated, source.data()); };
    for (const std::shared_ptr<Kept>& kept : all) {
      if (!kept) continue;
      std::unique_lock lock(kept->mutex, std::try_to_lock);
      if (lock && absl::c_any_of(kept->sources, is_outdated)) kept->Clear();
    }
  }

 private:
  static constexpr int64_t kPatience = 3, kRetry = 8;

  struct Kept {
    std::mutex mutex;
    std::vector<Tensor> sources;
    Tensor result;
    int64_t misses = 0;

    void Clear() { sources.clear(), result = Tensor(); }
  };

  struct Registry {
    std::mutex mutex;
    std::map<Key, std::weak_ptr<Kept>> entries;
  };

  static Registry& registry() {
    static Registry& one = *new Registry;  // Never destroyed: ops may outlive static objects.
    return one;
  }

  std::shared_ptr<Kept> Find(const Key& key) {
    std::lock_guard lock(mutex_);
    if (kept_ && key == key_) return kept_;
    kept_ = nullptr;
    std::lock_guard registered(registry().mutex);
    std::weak_ptr<Kept>& entry = registry().entries[key_ = key];
    if ((kept_ = entry.lock())) return kept_;
    entry = kept_ = std::shared_ptr<Kept>(new Kept, [key](Kept* kept) {
      delete kept;
      std::lock_guard registered(registry().mutex);
      const auto found = registry().entries.find(key);
      if (found != registry().entries.end() && found->second.expired()) registry().entries.erase(found);
    });
    return kept_;
  }

  std::mutex mutex_;
  Key key_;
  std::shared_ptr<Kept> kept_;
};

}  // namespace ipu
