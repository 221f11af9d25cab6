// What one function has really done: how often it was called, and when its kernels ran their original nodes.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "tensorflow/core/framework/node_def.pb.h"

namespace ipu {

// `grappler/fallbacks.py` has the same values.
enum class Cause { kArguments, kCheck, kVariables, kError };

class Tally {
 public:
  // The tally of that number, which lives as long as an op or Python holds it.
  static std::shared_ptr<Tally> Get(int64_t number);
  // The one that a node's `tally` attribute numbers.
  static std::shared_ptr<Tally> Of(const tensorflow::NodeDef& node);

  void CountCall() { ++calls_; }

  // Notes that `kernel` fell back in the call `step`. `evidence` gives JSON, and is asked once for each kernel and
  // cause. Returns true, once, when the function keeps falling back.
  bool CountFallback(int64_t step, const std::string& kernel, Cause cause, absl::FunctionRef<std::string()> evidence);

  // [calls, fallbacks, [[cause, runs, evidence], ...]]
  std::string ToJson();

 private:
  struct Entry {
    int64_t runs = 0;
    std::string evidence;
  };

  std::atomic<int64_t> calls_{0};
  std::mutex mutex_;
  int64_t fallbacks_ = 0;
  std::deque<int64_t> steps_;   // The latest calls that fell back. Several may be running.
  std::deque<int64_t> streak_;  // What `calls_` was at the latest few of them that raised no error.
  bool warned_ = false;
  std::map<std::pair<std::string, Cause>, Entry> entries_;
};

}  // namespace ipu
