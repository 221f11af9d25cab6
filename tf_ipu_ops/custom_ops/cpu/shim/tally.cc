#include "tally.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "export.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace ipu {
namespace {

using namespace tensorflow;

constexpr size_t kMostConcurrentCalls = 256;
// A function keeps falling back if it does in this many calls out of twice as many. An epoch's last batch does not.
constexpr int64_t kStreak = 5;

struct Tallies {
  std::mutex mutex;
  std::map<int64_t, std::weak_ptr<Tally>> by_number;
};
Tallies& tallies = *new Tallies;  // Never destroyed: ops may outlive the process's globals.
std::atomic<int64_t> fallback_runs{0};

class CountCallOp : public OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext*) override { tally_->CountCall(); }
  bool IsExpensive() override { return false; }

 private:
  const std::shared_ptr<Tally> tally_ = Tally::Of(def());
};

REGISTER_OP("IpuCountCall").Attr("tally: int").SetIsStateful().SetShapeFn(shape_inference::NoOutputs);
REGISTER_KERNEL_BUILDER(Name("IpuCountCall").Device(DEVICE_CPU), CountCallOp);

}  // namespace

std::shared_ptr<Tally> Tally::Get(int64_t number) {
  std::lock_guard lock(tallies.mutex);
  if (auto found = tallies.by_number[number].lock()) return found;
  std::shared_ptr<Tally> made(new Tally, [number](Tally* tally) {
    delete tally;
    std::lock_guard lock(tallies.mutex);
    if (tallies.by_number[number].expired()) tallies.by_number.erase(number);
  });
  tallies.by_number[number] = made;
  return made;
}

std::shared_ptr<Tally> Tally::Of(const NodeDef& node) { return Get(node.attr().at("tally").i()); }

bool Tally::CountFallback(int64_t step, const std::string& kernel, Cause cause,
                          absl::FunctionRef<std::string()> evidence) {
  ++fallback_runs;
  std::lock_guard lock(mutex_);
  Entry& entry = entries_[{kernel, cause}];
  if (entry.runs++ == 0) entry.evidence = evidence();
  if (std::find(steps_.begin(), steps_.end(), step) != steps_.end()) return false;
  ++fallbacks_;
  steps_.push_front(step);
  if (steps_.size() > kMostConcurrentCalls) steps_.pop_back();
  if (cause == Cause::kError) return false;
  streak_.push_front(calls_);
  if (streak_.size() > kStreak) streak_.pop_back();
  const bool keeps_on = streak_.size() == kStreak && streak_.front() - streak_.back() < 2 * kStreak;
  return keeps_on && !std::exchange(warned_, true);
}

std::string Tally::ToJson() {
  std::lock_guard lock(mutex_);
  std::string causes;
  for (const auto& [key, entry] : entries_) {
    absl::StrAppend(&causes, causes.empty() ? "[" : ",[", static_cast<int>(key.second), ",", entry.runs, ",",
                    entry.evidence, "]");
  }
  return absl::StrCat("[", calls_.load(), ",", fallbacks_, ",[", causes, "]]");
}

IPU_EXPORT int64_t ipu_fallback_runs() { return fallback_runs; }

IPU_EXPORT std::shared_ptr<Tally>* ipu_tally_hold(int64_t number) { return new auto(Tally::Get(number)); }

IPU_EXPORT void ipu_tally_release(std::shared_ptr<Tally>* held) { delete held; }

// The text is valid until this thread's next call.
IPU_EXPORT const char* ipu_tally_read(std::shared_ptr<Tally>* held) {
  static thread_local std::string text;
  return (text = (*held)->ToJson()).c_str();
}

}  // namespace ipu
