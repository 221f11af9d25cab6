// Holds a kernel's variables while it runs, locked in address order as TensorFlow's own ops lock them.
#pragma once

#include <algorithm>

#include "plan.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"

namespace ipu {

class LockedVariables {
 public:
  // `handle_of` gives an argument by its number.
  // Returns false if one is missing, uninitialized, or the same as another that is assigned.
  template <class Handle>
  bool Lock(tensorflow::OpKernelContext* context, const Plan& plan, Handle handle_of) TF_NO_THREAD_SAFETY_ANALYSIS {
    for (size_t i = 0; i < plan.variables.size(); ++i) {
      const tensorflow::Tensor& handle = handle_of(plan.inputs.size() + i);
      if (handle.dtype() != tensorflow::DT_RESOURCE || handle.NumElements() != 1) return false;
      const auto& resource = *static_cast<const tensorflow::ResourceHandle*>(handle.data());
      if (!LookupResource(context, resource, &held_.emplace_back()).ok()) return false;
      order_.emplace_back(held_.back().get(), plan.assigned[i] >= 0);
      tensors.push_back(held_.back()->tensor());
    }
    std::sort(order_.begin(), order_.end());
    for (size_t i = 1; i < order_.size(); ++i) {
      if (order_[i].first == order_[i - 1].first && order_[i].second) return false;
    }
    order_.erase(std::unique(order_.begin(), order_.end()), order_.end());
    for (auto [variable, assigned] : order_) assigned ? variable->mu()->lock() : variable->mu()->lock_shared();
    locked_ = true;
    for (const auto& variable : held_) sparse.push_back(variable->copy_on_read_mode.load());
    return std::all_of(held_.begin(), held_.end(), [](const auto& variable) { return variable->is_initialized; });
  }

  ~LockedVariables() TF_NO_THREAD_SAFETY_ANALYSIS {
    if (!locked_) return;
    for (auto [variable, assigned] : order_) assigned ? variable->mu()->unlock() : variable->mu()->unlock_shared();
  }

  absl::InlinedVector<tensorflow::Tensor*, 16> tensors;
  absl::InlinedVector<bool, 16> sparse;

 private:
  absl::InlinedVector<tensorflow::core::RefCountPtr<tensorflow::Var>, 16> held_;
  absl::InlinedVector<std::pair<tensorflow::Var*, bool>, 16> order_;
  bool locked_ = false;
};

}  // namespace ipu
