// The runs of one plan within one run of a loop. They share all that follows from the sizes, and their small buffers.
#pragma once

#include <array>
#include <optional>

#include "launch.h"
#include "slabs.h"
#include "variables.h"
#include "wave.h"

namespace ipu {

class Relaunch : private Launch {
 public:
  Relaunch(const Plan& plan, tensorflow::OpKernelContext* context);

  // Runs the kernel of `instruction` on the registers. If it leaves `*accepted` false, it has changed none of them.
  // `team` is used only for the waves that have work for several threads, and `alone` otherwise.
  absl::Status Run(const Instruction& instruction, tensorflow::Tensor* registers, Team& team, Team& alone,
                   bool* accepted);

 private:
  struct Prepared {
    std::vector<tensorflow::Tensor> sources;  // Held, so that the same address means the same values.
    tensorflow::Tensor result;
  };

  // A loop's state is read from one while the other is written.
  struct Spares {
    std::array<tensorflow::Tensor, 2> tensors;
    Slabs slabs;
  };

  bool FindVariables(const Instruction& instruction, const tensorflow::Tensor* registers);
  absl::Status Resize();
  absl::Status RunWaves(const Instruction& instruction, Team& team, Team& alone, bool* accepted);
  absl::Status Provide(int64_t slot, const Instruction& instruction);
  absl::Status Renew(int64_t preparation);

  tensorflow::Allocator* const allocator_;
  const Schedule* schedule_ = nullptr;  // Null until the sizes are bound.
  bool has_failed_check_ = false;
  std::optional<Variables> variables_;
  std::vector<tensorflow::Tensor> handles_;  // Those that `variables_` were found from.
  tensorflow::Tensor arena_;
  std::vector<char*> bases_;
  std::vector<RepeatedWave> waves_;
  std::vector<tensorflow::TensorShape> slot_shapes_, output_shapes_;
  std::vector<const tensorflow::Tensor*> contents_;  // Of each slot: an argument, a spare, or one of `tensors_`.
  std::vector<char> is_parallel_;
  std::vector<Spares> spares_;
  std::vector<Prepared> prepared_;
};

}  // namespace ipu
