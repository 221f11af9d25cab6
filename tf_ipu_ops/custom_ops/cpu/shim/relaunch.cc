#include "relaunch.h"

namespace ipu {
namespace {

namespace tf = tensorflow;

// A larger buffer is not kept as a spare, so that the ops that come after may overwrite or free it.
constexpr int64_t kMostSpareElements = 8192;

void Empty(tf::Tensor& tensor) {
  if (tensor.data()) tensor = tf::Tensor();
}

}  // namespace

Relaunch::Relaunch(const Plan& plan, tf::OpKernelContext* context)
    : Launch(plan, context), allocator_(context->get_allocator({})), prepared_(plan.preparations.size()) {
  arguments_.resize(plan.inputs.size() + plan.variables.size());
}

absl::Status Relaunch::Run(const Instruction& instruction, tf::Tensor* registers, Team& team, Team& alone,
                           bool* accepted) {
  *accepted = false;
  const auto input = [&](size_t i) -> tf::Tensor& { return registers[instruction.inputs[i]]; };
  const size_t inputs = plan_.inputs.size();
  LockedVariables variables;
  if (has_failed_check_) return absl::OkStatus();
  if (!plan_.variables.empty() && !(FindVariables(instruction, registers) && variables.Lock(*variables_))) {
    return absl::OkStatus();
  }
  for (size_t i = 0; i < arguments_.size(); ++i) arguments_[i] = i < inputs ? &input(i) : variables.tensors[i - inputs];
  sparse_ = variables.sparse;
  if (!schedule_ || !HasForms() || !HasSizes()) {
    schedule_ = nullptr;
    if (!Bind()) return absl::OkStatus();
    TF_RETURN_IF_ERROR(Resize());
  }
  if (!plan_.variables.empty()) ReleaseOutdated();
  TF_RETURN_IF_ERROR(RunWaves(instruction, team, alone, accepted));
  if (!*accepted) {
    has_failed_check_ = true;  // The kernel's own op knows when to try again.
    tensors_.clear(), spares_.clear();
    return absl::OkStatus();
  }

  for (size_t i = 0; i < plan_.assigned.size(); ++i) {
    tf::Tensor& variable = *variables.tensors[i];
    if (plan_.assigned[i] < 0) continue;
    CHECK(variable.CopyFrom(*contents_[plan_.assigned[i]], tf::TensorShape(variable.shape())));
  }
  for (size_t i = 0; i < plan_.outputs.size(); ++i) {
    CHECK(registers[instruction.outputs[i]].CopyFrom(*contents_[plan_.outputs[i].slot], output_shapes_[i]));
  }
  for (const Wave& wave : schedule_->waves) {
    for (int64_t slot : wave.allocate) Empty(tensors_[slot]);
  }
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (instruction.takes[i]) input(i) = tf::Tensor();
  }
  return absl::OkStatus();
}

bool Relaunch::FindVariables(const Instruction& instruction, const tf::Tensor* registers) {
  const auto handle = [&](size_t i) -> const tf::Tensor& { return registers[instruction.inputs[i]]; };
  size_t next = plan_.inputs.size();
  const auto is_same = [&](const tf::Tensor& known) { return known.data() == handle(next++).data(); };
  if (!handles_.empty() && std::all_of(handles_.begin(), handles_.end(), is_same)) return true;
  handles_.clear();
  if (!variables_.emplace().Find(context_, plan_, handle)) return false;
  for (next = plan_.inputs.size(); variables_->are_lasting() && next < arguments_.size();) {
    handles_.push_back(handle(next++));
  }
  return true;
}

absl::Status Relaunch::Resize() {
  const Schedule& schedule = ChooseSchedule();
  TF_RETURN_IF_ERROR(context_->allocate_temp(tf::DT_UINT8, {schedule.arena_bytes}, &arena_));
  bases_.clear(), waves_.clear(), is_parallel_.clear(), slot_shapes_.clear(), output_shapes_.clear();
  for (const Slot& slot : schedule.slots) {
    bases_.push_back(FixedBase(slot, arena_));
    TF_RETURN_IF_ERROR(slot_shapes_.emplace_back().AddDimWithStatus(Value(slot.size)));
  }
  for (const Wave& wave : schedule.waves) {
    waves_.emplace_back(plan_, wave, symbols_.data());
    is_parallel_.push_back(Value(wave.parallel) > 0);
  }
  for (const Result& output : plan_.outputs) output_shapes_.push_back(Shape(output.shape));
  tensors_.resize(schedule.slots.size());
  contents_.resize(schedule.slots.size());
  spares_ = std::vector<Spares>(schedule.slots.size());
  schedule_ = &schedule;
  return absl::OkStatus();
}

absl::Status Relaunch::RunWaves(const Instruction& instruction, Team& team, Team& alone, bool* accepted) {
  for (size_t i = 0; i < arguments_.size(); ++i) bases_[i] = static_cast<char*>((contents_[i] = arguments_[i])->data());
  for (size_t i = 0; i < waves_.size(); ++i) {
    const Wave& wave = schedule_->waves[i];
    for (int64_t slot : wave.allocate) {
      TF_RETURN_IF_ERROR(Provide(slot, instruction));
      bases_[slot] = static_cast<char*>(contents_[slot]->data());
    }
    TF_RETURN_IF_ERROR(waves_[i].Run(bases_.data(), is_parallel_[i] ? team : alone));
    for (int64_t slot : wave.checks) {
      if (*bases_[slot]) return absl::OkStatus();
    }
    for (int64_t slot : wave.release) Empty(tensors_[slot]);
  }
  *accepted = true;
  return absl::OkStatus();
}

// As in a single launch, memory is written to only if nothing else refers to it.
absl::Status Relaunch::Provide(int64_t index, const Instruction& instruction) {
  const Slot& slot = schedule_->slots[index];
  const int64_t source = slot.source, inputs = plan_.inputs.size();
  const auto use = [&](const tf::Tensor& tensor) {
    contents_[index] = &tensor;
    return absl::OkStatus();
  };
  if (slot.place == Place::PREPARED) {
    TF_RETURN_IF_ERROR(Renew(source));
    return use(prepared_[source].result);
  }
  if (source >= 0 && schedule_->slots[source].place == Place::ALLOCATED) {
    return use(tensors_[index] = *contents_[source]);
  }
  const bool may_overwrite = source >= inputs || (source >= 0 && instruction.takes[source]);
  if (may_overwrite && arguments_[source]->RefCountIsOne()) {
    return use(source < inputs ? *arguments_[source] : tensors_[index] = *arguments_[source]);
  }
  auto& [spares, slabs] = spares_[index];
  for (const tf::Tensor& spare : spares) {
    if (spare.RefCountIsOne()) return use(spare);
  }
  const tf::TensorShape& shape = slot_shapes_[index];
  const auto dtype = static_cast<tf::DataType>(slot.dtype);
  const bool is_small = shape.num_elements() <= kMostSpareElements;
  tf::Tensor fresh = is_small ? slabs.Next(allocator_, dtype, shape) : tf::Tensor(allocator_, dtype, shape);
  if (!fresh.IsInitialized()) return absl::ResourceExhaustedError("Out of memory for a tensor in a loop.");
  if (!is_small) return use(tensors_[index] = std::move(fresh));
  spares[1] = std::move(spares[0]);
  return use(spares[0] = std::move(fresh));
}

absl::Status Relaunch::Renew(int64_t number) {
  const std::vector<int64_t>& sources = plan_.preparations[number].sources;
  Prepared& prepared = prepared_[number];
  bool can_keep = true, is_current = !prepared.sources.empty();
  for (size_t i = 0; i < sources.size(); ++i) {
    const int64_t variable = sources[i] - plan_.inputs.size();
    can_keep &= variable < 0 || !sparse_[variable];
    is_current = is_current && prepared.sources[i].data() == arguments_[sources[i]]->data();
  }
  if (!can_keep || !is_current) {
    prepared = {};
    TF_RETURN_IF_ERROR(Prepare(number, &prepared.result));
    for (size_t i = 0; can_keep && i < sources.size(); ++i) prepared.sources.push_back(*arguments_[sources[i]]);
  }
  return absl::OkStatus();
}

}  // namespace ipu
