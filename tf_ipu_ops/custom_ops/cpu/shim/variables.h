// Holds a kernel's variables while it runs, locked in address order as TensorFlow's own ops lock them.
#pragma once

#include <algorithm>

#include "plan.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"

namespace ipu {

// The variables that a kernel's handles stand for.
class Variables {
 public:
  // `handle_of` gives an argument by its number.
  // Returns false if one is missing, or the same as another that is assigned.
  template <class Handle>
  bool Find(tensorflow::OpKernelContext* context, const Plan& plan, Handle handle_of) {
    const size_t count = plan.variables.size();
    held_.reserve(count), order_.reserve(count), tensors_.reserve(count);
    for (size_t i = 0; i < count; ++i) {
      const tensorflow::Tensor& handle = handle_of(plan.inputs.size() + i);
      if (handle.dtype() != tensorflow::DT_RESOURCE || handle.NumElements() != 1) return false;
      const auto& resource = *static_cast<const tensorflow::ResourceHandle*>(handle.data());
      if (!LookupResource(context, resource, &held_.emplace_back()).ok()) return false;
      are_lasting_ &= resource.IsRefCounting();
      order_.emplace_back(held_.back().get(), plan.assigned[i] >= 0);
      tensors_.push_back(held_.back()->tensor());
    }
    std::sort(order_.begin(), order_.end());
    for (size_t i = 1; i < order_.size(); ++i) {
      if (order_[i].first == order_[i - 1].first && order_[i].second) return false;
    }
    order_.erase(std::unique(order_.begin(), order_.end()), order_.end());
    return true;
  }

  // Whether the same handles will always give the same variables. One that has a name can be destroyed and made anew.
  bool are_lasting() const { return are_lasting_; }

 private:
  friend class LockedVariables;

  absl::InlinedVector<tensorflow::core::RefCountPtr<tensorflow::Var>, 16> held_;
  absl::InlinedVector<std::pair<tensorflow::Var*, bool>, 16> order_;
  absl::InlinedVector<tensorflow::Tensor*, 16> tensors_;
  bool are_lasting_ = true;
};

class LockedVariables {
 public:
  // Returns false if one is uninitialized. They must outlive this.
  bool Lock(const Variables& variables) TF_NO_THREAD_SAFETY_ANALYSIS {
    // A model's run has pushed them out of the cache, and locks would fetch them only one after another.
    for (auto [variable, assigned] : variables.order_) __builtin_prefetch(variable->mu(), 1);
    for (auto [variable, assigned] : variables.order_) {
      assigned ? variable->mu()->lock() : variable->mu()->lock_shared();
    }
    locked_ = &variables;
    tensors = variables.tensors_;
    sparse.reserve(tensors.size());
    for (const auto& variable : variables.held_) {
      if (!variable->is_initialized) return false;
      sparse.push_back(variable->copy_on_read_mode.load());
    }
    return true;
  }

  template <class Handle>
  bool Lock(tensorflow::OpKernelContext* context, const Plan& plan, Handle handle_of) {
    return own_.Find(context, plan, handle_of) && Lock(own_);
  }

  ~LockedVariables() TF_NO_THREAD_SAFETY_ANALYSIS {
    if (!locked_) return;
    for (auto [variable, assigned] : locked_->order_) {
      assigned ? variable->mu()->unlock() : variable->mu()->unlock_shared();
    }
  }

  absl::Span<tensorflow::Tensor* const> tensors;
  absl::InlinedVector<bool, 16> sparse;

 private:
  Variables own_;
  const Variables* locked_ = nullptr;
};

}  // namespace ipu
