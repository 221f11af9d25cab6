// A check can fail late, after most of the plan's work. So a plan whose checks keep failing is tried ever more rarely.
#pragma once

#include <atomic>
#include <cstdint>

namespace ipu {

class Backoff {
 public:
  bool IsFailing() const { return failures_ != 0; }
  bool ShouldSkip() const {
    const int64_t failures = failures_;
    const bool is_power_of_two = (failures & (failures - 1)) == 0;
    return failures > kPatience && !is_power_of_two && failures % kLongestPause != 0;
  }
  void Fail() { ++failures_; }
  void Succeed() {
    if (failures_) failures_ = 0;
  }

 private:
  static constexpr int64_t kPatience = 4, kLongestPause = 64;
  std::atomic<int64_t> failures_{0};
};

}  // namespace ipu
