#include "shortcut.h"

#include "absl/container/flat_hash_map.h"
#include "export.h"
#include "launch.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "variables.h"

namespace ipu {
namespace {

using namespace tensorflow;

class Shortcut {
 public:
  // The function's first `given` arguments come with each call. Null unless all the others can be kept.
  static std::shared_ptr<Shortcut> From(const std::shared_ptr<Region>& region, int64_t given,
                                        OpKernelContext* context) {
    const auto shortcut = std::make_shared<Shortcut>();
    shortcut->region_ = region, shortcut->given_ = given, shortcut->device_ = context->device()->name();
    for (size_t i = 0; i < region->sources.size(); ++i) {
      const bool is_given = shortcut->IsGiven(i);
      if (i < region->plan->inputs.size()) {
        shortcut->kept_.push_back(is_given ? Tensor() : context->input(i));
      } else if (is_given) {
        return nullptr;
      }
    }
    Variables& variables = shortcut->variables_;
    return variables.Find(context, *region->plan, Inputs{context}) && variables.are_lasting() ? shortcut : nullptr;
  }

  const std::string& device() const { return device_; }

  bool Fits(OpKernelContext* context) const {
    const std::vector<int64_t>& results = region_->results;
    bool fits = context->num_inputs() == given_ + 1 && context->num_outputs() == static_cast<int>(results.size()) + 1;
    for (size_t i = 0; fits && i < results.size(); ++i) {
      fits = context->expected_output_dtype(i) == region_->plan->outputs[results[i]].dtype;
    }
    return fits;
  }

  // Changes nothing unless it accepts the call. The kernel's own op falls back, and knows when to try again.
  absl::Status Run(OpKernelContext* context, bool* accepted) const {
    LockedVariables variables;
    if (region_->backoff.IsFailing() || !variables.Lock(variables_)) return absl::OkStatus();
    const auto input = [&](int i) -> const Tensor& {
      return IsGiven(i) ? context->input(region_->sources[i]) : kept_[i];
    };
    Launch launch(*region_->plan, context, input, variables.tensors, variables.sparse);
    if (launch.Bind()) TF_RETURN_IF_ERROR(launch.Run(accepted, /*is_alone=*/true));
    if (!*accepted) return absl::OkStatus();
    region_->tally->CountCall();
    launch.Assign(variables.tensors);
    for (size_t i = 0; i < region_->results.size(); ++i) context->set_output(i, launch.Output(region_->results[i]));
    return absl::OkStatus();
  }

 private:
  bool IsGiven(size_t input) const { return region_->sources[input] >= 0 && region_->sources[input] < given_; }

  std::shared_ptr<Region> region_;
  int64_t given_;
  std::string device_;
  std::vector<Tensor> kept_;
  Variables variables_;
};

struct Shortcuts {
  struct Wish {
    std::string function;
    int64_t given;
  };

  std::mutex mutex;
  int64_t last_number = 0;
  absl::flat_hash_map<int64_t, Wish> awaited;
  std::atomic<bool> are_awaited{false};
  absl::flat_hash_map<int64_t, std::shared_ptr<const Shortcut>> ready;

  std::shared_ptr<const Shortcut> Find(int64_t number) {
    std::lock_guard lock(mutex);
    const auto found = ready.find(number);
    return found == ready.end() ? nullptr : found->second;
  }
};
Shortcuts& shortcuts = *new Shortcuts;  // Never destroyed: ops may outlive the process's globals.

// Its last output is a scalar if it has run the function. Otherwise all its outputs are empty.
class ShortcutOp : public OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override {
    const Tensor& number = context->input(num_inputs() - 1);
    const auto shortcut = number.dims() ? nullptr : shortcuts.Find(*static_cast<const int64_t*>(number.data()));
    OP_REQUIRES(context, shortcut && shortcut->Fits(context),
                absl::InvalidArgumentError("No shortcut of that number takes these operands."));
    bool accepted = false;
    OP_REQUIRES_OK(context, shortcut->Run(context, &accepted));
    if (accepted) return context->set_output(num_outputs() - 1, number);
    for (int i = 0; i < num_outputs(); ++i) context->set_output(i, Tensor(output_type(i), TensorShape({0})));
  }
};

REGISTER_OP("IpuShortcut")
    .Input("arguments: Tin")
    .Input("number: int64")
    .Output("results: Tout")
    .Output("outcome: int64")
    .Attr("Tin: list(type) >= 0")
    .Attr("Tout: list(type) >= 0")
    .SetIsStateful()
    .SetShapeFn(shape_inference::UnknownShape);
REGISTER_KERNEL_BUILDER(Name("IpuShortcut").Device(DEVICE_CPU), ShortcutOp);

}  // namespace

void OfferShortcut(const std::shared_ptr<Region>& region, OpKernelContext* context) {
  if (!shortcuts.are_awaited || region->function.empty()) return;
  std::lock_guard lock(shortcuts.mutex);
  for (const auto& [number, wish] : shortcuts.awaited) {
    if (wish.function != region->function || shortcuts.ready.contains(number)) continue;
    if (auto shortcut = Shortcut::From(region, wish.given, context)) shortcuts.ready[number] = std::move(shortcut);
  }
}

// Gives the number that the shortcut will have, if the function's next run leaves one.
IPU_EXPORT int64_t ipu_shortcut_await(const char* function, int64_t given) {
  std::lock_guard lock(shortcuts.mutex);
  shortcuts.awaited[++shortcuts.last_number] = {function, given};
  shortcuts.are_awaited = true;
  return shortcuts.last_number;
}

// Stops awaiting it. Gives the name of its device, or null if none has come.
IPU_EXPORT const char* ipu_shortcut_collect(int64_t number) {
  std::lock_guard lock(shortcuts.mutex);
  shortcuts.awaited.erase(number);
  shortcuts.are_awaited = !shortcuts.awaited.empty();
  const auto found = shortcuts.ready.find(number);
  return found == shortcuts.ready.end() ? nullptr : found->second->device().c_str();
}

IPU_EXPORT void ipu_shortcut_release(int64_t number) {
  const auto shortcut = shortcuts.Find(number);  // It is freed after the lock.
  std::lock_guard lock(shortcuts.mutex);
  shortcuts.ready.erase(number);
}

}  // namespace ipu
