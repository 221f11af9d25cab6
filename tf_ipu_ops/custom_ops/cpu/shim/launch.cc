#include "launch.h"

#include "keeper.h"
#include "wave.h"

namespace ipu {
namespace {

namespace tf = tensorflow;

// A float that is no whole number of the size that plans expect counts as one that they never do.
int64_t Whole(double value) {
  constexpr int64_t kUnexpected = int64_t{1} << 30;
  return value > -kUnexpected && value < kUnexpected && value == static_cast<int64_t>(value) ? value : -kUnexpected;
}

int64_t Element(const tf::Tensor& tensor, int64_t index) {
  if (tensor.dtype() == tf::DT_FLOAT) return Whole(static_cast<const float*>(tensor.data())[index]);
  if (tensor.dtype() == tf::DT_DOUBLE) return Whole(static_cast<const double*>(tensor.data())[index]);
  return tensor.dtype() == tf::DT_INT32 ? static_cast<const int32_t*>(tensor.data())[index]
                                        : static_cast<const int64_t*>(tensor.data())[index];
}

// Whether all that the signature speaks of can be measured.
bool HasForm(const Signature& signature, const tf::Tensor& tensor) {
  return tensor.dtype() == signature.dtype && static_cast<int64_t>(signature.values.size()) <= tensor.NumElements() &&
         (signature.flat || tensor.dims() == static_cast<int>(signature.shape.size()));
}

bool Matches(const Signature& signature, const tf::Tensor& tensor, const int64_t* symbols) {
  for (size_t i = 0; i < signature.shape.size(); ++i) {
    if (Evaluate(signature.shape[i], symbols) != (signature.flat ? tensor.NumElements() : tensor.dim_size(i))) {
      return false;
    }
  }
  for (size_t i = 0; i < signature.values.size(); ++i) {
    if (Evaluate(signature.values[i], symbols) != Element(tensor, i)) return false;
  }
  return true;
}

template <class Test>
bool All(const Plan& plan, const tf::Tensor* const* argument, Test test) {
  for (const auto* signatures : {&plan.inputs, &plan.variables}) {
    for (const Signature& signature : *signatures) {
      if (!test(signature, **argument++)) return false;
    }
  }
  return true;
}

int64_t DivideDown(int64_t a, int64_t b) { return b <= 0 ? 0 : a / b - (a % b < 0); }

}  // namespace

// All that follows from the sizes alone.
struct SizedSchedule {
  // `bound` are the symbols that the arguments give. `symbols` goes on with the schedule's own.
  SizedSchedule(const Plan& plan, const Schedule& schedule, absl::Span<const int64_t> bound, const int64_t* symbols)
      : schedule(schedule), bound(bound.begin(), bound.end()), is_parallel(Evaluate(schedule.parallel, symbols) > 0) {
    slot_sizes.reserve(schedule.slots.size()), waves.reserve(schedule.waves.size());
    for (const Slot& slot : schedule.slots) slot_sizes.push_back(Evaluate(slot.size, symbols));
    for (const Wave& wave : schedule.waves) waves.emplace_back(plan, wave, symbols);
  }

  const Schedule& schedule;
  const std::vector<int64_t> bound;
  const bool is_parallel;
  std::vector<int64_t> slot_sizes;
  std::vector<SizedWave> waves;
};

Launch::Launch(const Plan& plan, tf::OpKernelContext* context, Input input, absl::Span<tf::Tensor* const> variables,
               absl::Span<const bool> sparse)
    : plan_(plan), context_(context), sparse_(sparse) {
  for (size_t i = 0; i < plan.inputs.size(); ++i) arguments_.push_back(&input(i));
  arguments_.insert(arguments_.end(), variables.begin(), variables.end());
}

bool Launch::Bind() {
  if (!HasForms()) return false;
  symbols_.clear();
  Define(plan_.definitions);
  return Holds(plan_.conditions) && HasSizes();
}

bool Launch::HasForms() const { return All(plan_, arguments_.data(), HasForm); }

bool Launch::HasSizes() const {
  const auto matches = [&](const Signature& own, const tf::Tensor& x) { return Matches(own, x, symbols_.data()); };
  return All(plan_, arguments_.data(), matches);
}

void Launch::Define(const std::vector<Definition>& definitions) {
  const auto evaluate = [&](Rule rule, int64_t a, int64_t b) -> int64_t {
    switch (rule) {
      case Rule::AXIS: return arguments_[a]->dim_size(b);
      case Rule::VALUE: return Element(*arguments_[a], b);
      case Rule::ELEMENTS: return arguments_[a]->NumElements();
      case Rule::QUOTIENT: return DivideDown(a, b);
      case Rule::MIN: return std::min(a, b);
      case Rule::MAX: return std::max(a, b);
      default: return a;
    }
  };
  for (const Definition& x : definitions) symbols_.push_back(evaluate(x.rule, Value(x.a), Value(x.b)));
}

bool Launch::Holds(const std::vector<Size>& conditions) const {
  return std::all_of(conditions.begin(), conditions.end(), [&](const Size& size) { return Value(size) >= 0; });
}

tf::thread::ThreadPool* Launch::Pool(const SizedSchedule& sized) const {
  return sized.is_parallel ? context_->device()->tensorflow_cpu_worker_threads()->workers : nullptr;
}

// All choices depend on the sizes and the thread count alone, so sums are combined in the same order on every run.
const Schedule& Launch::ChooseSchedule() {
  const Schedule* schedule = plan_.schedules.data();
  while (!Holds(schedule->conditions)) ++schedule;
  Define(schedule->definitions);
  return *schedule;
}

void Launch::ReleaseOutdated() const {
  absl::InlinedVector<const void*, 8> outdated;
  for (size_t i = 0; i < plan_.assigned.size(); ++i) {
    const tf::Tensor& variable = *arguments_[plan_.inputs.size() + i];
    if (plan_.assigned[i] >= 0 && !variable.RefCountIsOne()) outdated.push_back(variable.data());
  }
  if (!outdated.empty()) Keeper::Release(outdated);
}

std::shared_ptr<const SizedSchedule> Launch::Recall() {
  std::unique_lock lock(plan_.mutex);
  std::shared_ptr<const SizedSchedule> sized = plan_.latest;
  lock.unlock();
  if (sized && absl::c_equal(sized->bound, symbols_)) return sized;
  const size_t bound = symbols_.size();
  const Schedule& schedule = ChooseSchedule();
  const auto made =
      std::make_shared<SizedSchedule>(plan_, schedule, absl::MakeSpan(symbols_.data(), bound), symbols_.data());
  lock.lock();
  return plan_.latest = made;
}

absl::Status Launch::Run(bool* accepted, bool is_alone) {
  const std::shared_ptr<const SizedSchedule> sized = Recall();
  ReleaseOutdated();
  tf::port::ScopedFlushDenormal flush;
  Team team(Pool(*sized));
  TF_RETURN_IF_ERROR(Execute(*sized, arguments_, team, tensors_, accepted));
  if (is_alone) team.HandOver();
  return absl::OkStatus();
}

char* Launch::FixedBase(const Slot& slot, const tf::Tensor& arena) const {
  if (slot.place == Place::ARENA) return static_cast<char*>(arena.data()) + slot.source;
  return slot.place == Place::CONSTANT ? const_cast<char*>(plan_.image.get()) + slot.source : nullptr;
}

absl::Status Launch::Execute(const SizedSchedule& sized, Arguments arguments, Team& team, Tensors& tensors,
                             bool* accepted) {
  const Schedule& schedule = sized.schedule;
  tf::Tensor arena;
  if (schedule.arena_bytes) TF_RETURN_IF_ERROR(context_->allocate_temp(tf::DT_UINT8, {schedule.arena_bytes}, &arena));
  absl::InlinedVector<char*, 8> bases(schedule.slots.size());
  tensors.resize(schedule.slots.size());
  for (size_t i = 0; i < schedule.slots.size(); ++i) {
    const Slot& slot = schedule.slots[i];
    const bool is_given = slot.place == Place::ARGUMENT;
    bases[i] = is_given ? static_cast<char*>(arguments[slot.source]->data()) : FixedBase(slot, arena);
  }
  *accepted = true;
  for (const SizedWave& sized_wave : sized.waves) {
    const Wave& wave = sized_wave.wave();
    for (int64_t slot : wave.allocate) {
      TF_RETURN_IF_ERROR(Allocate(sized, slot, tensors));
      bases[slot] = static_cast<char*>(tensors[slot].data());
    }
    TF_RETURN_IF_ERROR(sized_wave.Run(bases.data(), team));
    for (int64_t slot : wave.checks) *accepted &= *bases[slot] == 0;
    if (!*accepted) break;
    for (int64_t slot : wave.release) tensors[slot] = tf::Tensor();
  }
  return absl::OkStatus();
}

// An argument's memory is taken over only if nothing else refers to it.
absl::Status Launch::Allocate(const SizedSchedule& sized, int64_t index, Tensors& tensors) {
  const Schedule& schedule = sized.schedule;
  const Slot& slot = schedule.slots[index];
  const auto dtype = static_cast<tf::DataType>(slot.dtype);
  const int64_t inputs = plan_.inputs.size(), source = slot.source;
  tf::Tensor& tensor = tensors[index];
  if (slot.place == Place::PREPARED) return Prepare(source, &tensor);
  tf::TensorShape shape;
  TF_RETURN_IF_ERROR(shape.AddDimWithStatus(sized.slot_sizes[index]));
  if (source >= 0 && schedule.slots[source].place == Place::ALLOCATED) {
    tensor = tensors[source];
  } else if (source >= 0 && source < inputs) {
    return context_->forward_input_or_allocate_temp({static_cast<int>(source)}, dtype, shape, &tensor);
  } else if (source >= 0 && arguments_[source]->RefCountIsOne()) {
    tensor = *arguments_[source];
  } else {
    return context_->allocate_temp(dtype, shape, &tensor);
  }
  return absl::OkStatus();
}

absl::Status Launch::Prepare(int64_t number, tf::Tensor* result) {
  const Preparation& preparation = plan_.preparations[number];
  absl::InlinedVector<const tf::Tensor*, 8> sources;
  Keeper::Key key(preparation.recipe.begin(), preparation.recipe.end());
  bool can_keep = preparation.lasting;
  for (int64_t source : preparation.sources) {
    const int64_t variable = source - plan_.inputs.size();
    const tf::Tensor* tensor = sources.emplace_back(arguments_[source]);
    key.push_back(reinterpret_cast<int64_t>(variable < 0 ? tensor->data() : tensor));
    can_keep &= variable < 0 || !sparse_[variable];
  }
  const auto make = [&](tf::Tensor* made) {
    Tensors tensors;
    const SizedSchedule sized(plan_, preparation.schedule, {}, symbols_.data());
    Team team(Pool(sized));
    bool accepted;
    TF_RETURN_IF_ERROR(Execute(sized, sources, team, tensors, &accepted));
    *made = tensors[sources.size()];
    return absl::OkStatus();
  };
  if (!can_keep) plan_.keepers[number]->Drop();
  return can_keep ? plan_.keepers[number]->Get(key, sources, make, result) : make(result);
}

void Launch::Assign(absl::Span<tf::Tensor* const> variables) const {
  for (size_t i = 0; i < plan_.assigned.size(); ++i) {
    tf::Tensor& variable = *variables[i];
    if (plan_.assigned[i] >= 0) variable = View(plan_.assigned[i], variable.shape());
  }
}

tf::Tensor Launch::Output(int64_t number) const {
  return View(plan_.outputs[number].slot, Shape(plan_.outputs[number].shape));
}

tf::TensorShape Launch::Shape(const std::vector<Size>& sizes) const {
  tf::TensorShape shape;
  for (const Size& size : sizes) shape.AddDim(Value(size));
  return shape;
}

tf::Tensor Launch::View(int64_t slot, const tf::TensorShape& shape) const {
  tf::Tensor view;
  CHECK(view.CopyFrom(slot < static_cast<int64_t>(arguments_.size()) ? *arguments_[slot] : tensors_[slot], shape));
  return view;
}

}  // namespace ipu
