// The op that runs a loop: it follows a routine's instructions on one thread, in place of TensorFlow's executor.
#include <optional>

#include "absl/algorithm/container.h"
#include "frame.h"
#include "lists.h"
#include "planned_op.h"
#include "relaunch.h"
#include "tensorflow/core/common_runtime/executor.h"
#include "tensorflow/core/framework/graph.pb.h"
#include "tensorflow/core/public/version.h"
#include "updates.h"

namespace ipu {
namespace {

using namespace tensorflow;

// A stock op with more may want the threads that the team is keeping busy.
constexpr int64_t kMostElementsBesideTeam = 1 << 15;

struct LoopNode {
  std::unique_ptr<OpKernel> kernel;  // Null for the first node.
  const Plan* plan;                  // Null for a stock op.
  ListShortcut list;
  UpdateShortcut update;
  std::string name;
};

// One run of a routine.
class LoopRun {
 public:
  LoopRun(const Routine& routine, const char* code, const std::vector<LoopNode>& nodes, OpKernelContext* context)
      : routine_(routine),
        nodes_(nodes),
        context_(context),
        allocator_(context->get_allocator({})),
        registers_(routine.registers),
        frame_(routine, code, registers_.data(), context),
        relaunches_(nodes.size()) {
    ++running_;
    params_.step_id = context->step_id();
    params_.device = context->device();
    params_.resource_manager = context->resource_manager();
    params_.step_container = context->step_container();
    params_.cancellation_manager = context->cancellation_manager();
    params_.function_library = context->function_library();
    params_.runner = context->runner();
    for (int i = 0; i < context->num_inputs(); ++i) {
      const Tensor& input = context->input(i);
      const bool is_ours = input.dtype() != DT_RESOURCE &&
                           context->forward_input(i, OpKernelContext::Params::kNoReservation, input.dtype(),
                                                  input.shape(), DEVICE_MEMORY, AllocatorAttributes());
      registers_[i] = is_ours ? std::exchange(const_cast<Tensor&>(input), Tensor()) : input;
    }
  }
  ~LoopRun() { --running_; }

  // The results `packed` go only to ops that know a packed list.
  absl::Status Run(absl::Span<const int32_t> packed) {
    port::ScopedFlushDenormal flush;
    for (size_t next = 0, end = routine_.instructions.size(); next < end;) {
      if (const int64_t entry = routine_.instructions[next].entry; entry >= 0) {
        TF_RETURN_IF_ERROR(Cancellation());
        if (frame_.Run(routine_.entries[entry], &next, routine_.chunk ? team() : alone_) && next == end) break;
      }
      const Instruction& instruction = routine_.instructions[next++];
      for (int64_t index : instruction.release) registers_[index] = Tensor();
      TF_RETURN_IF_ERROR(Fetch(instruction.inputs));
      for (int64_t index : instruction.outputs) frame_.Outdate(index);
      if (instruction.action == Action::MOVE) {
        Gather(instruction);
        for (size_t i = 0; i < arguments_.size(); ++i) registers_[instruction.outputs[i]] = std::move(arguments_[i]);
      } else if (instruction.action == Action::BRANCH) {
        TF_RETURN_IF_ERROR(Branch(instruction, &next));
      } else if (absl::Status status = RunNode(instruction); !status.ok()) {
        return Blame(status, nodes_[instruction.node]);
      }
    }
    TF_RETURN_IF_ERROR(Fetch(routine_.results));
    for (size_t i = 0; i < routine_.results.size(); ++i) {
      Tensor result = registers_[routine_.results[i]];
      if (!absl::c_linear_search(packed, i)) PackedList::Unpack(result, allocator_);
      context_->set_output(i, std::move(result));
    }
    return absl::OkStatus();
  }

 private:
  static absl::Status Blame(absl::Status status, const LoopNode& node) {
    errors::AppendToMessage(&status, absl::StrCat(" [[", errors::FormatNodeNameForError(node.name), "]]"));
    return status;
  }

  absl::Status Fetch(const std::vector<int64_t>& indices) {
    const bool has_all = absl::c_all_of(indices, [&](int64_t index) { return frame_.Fetch(index); });
    return has_all ? absl::OkStatus() : absl::ResourceExhaustedError("Out of memory for a tensor in a loop.");
  }

  void Gather(const Instruction& instruction) {
    arguments_.resize(instruction.inputs.size());
    for (size_t i = 0; i < arguments_.size(); ++i) {
      Tensor& source = registers_[instruction.inputs[i]];
      instruction.takes[i] ? arguments_[i] = std::move(source) : arguments_[i] = source;
    }
  }

  absl::Status Cancellation() const {
    CancellationManager* manager = context_->cancellation_manager();
    const bool is_cancelled = manager && manager->IsCancelled();
    return is_cancelled ? absl::CancelledError("Loop execution was cancelled.") : absl::OkStatus();
  }

  absl::Status Branch(const Instruction& instruction, size_t* next) {
    TF_RETURN_IF_ERROR(Cancellation());
    size_t choice = instruction.targets.size() - 1;
    if (!instruction.inputs.empty()) {
      const Tensor& test = registers_[instruction.inputs[0]];
      if (test.dims()) {
        return absl::InvalidArgumentError(
            absl::StrCat("The second input must be a scalar, but it has shape ", test.shape().DebugString()));
      }
      const void* value = test.data();
      choice = std::min<size_t>(
          choice, test.dtype() == DT_BOOL ? *static_cast<const bool*>(value) : *static_cast<const int32_t*>(value));
    }
    *next = instruction.targets[choice];
    return absl::OkStatus();
  }

  absl::Status RunNode(const Instruction& instruction) {
    const LoopNode& node = nodes_[instruction.node];
    if (node.plan) {
      std::unique_ptr<Relaunch>& relaunch = relaunches_[instruction.node];
      if (!relaunch) relaunch = std::make_unique<Relaunch>(*node.plan, context_);
      bool accepted;
      TF_RETURN_IF_ERROR(relaunch->Run(instruction, registers_.data(), team(), alone_, &accepted));
      if (accepted) return absl::OkStatus();
    } else if (node.list.Run(instruction, registers_.data(), allocator_) ||
               node.update.Run(instruction, registers_.data())) {
      return absl::OkStatus();
    }
    for (int64_t index : instruction.inputs) {
      if (PackedList::Unpack(registers_[index], allocator_)) frame_.Outdate(index);
    }
    return CallKernel(instruction, *node.kernel);
  }

  absl::Status CallKernel(const Instruction& instruction, OpKernel& kernel) {
    Gather(instruction);
    absl::InlinedVector<TensorValue, 8> inputs;
    for (Tensor& argument : arguments_) {
      inputs.emplace_back(&argument);
      if (argument.NumElements() > kMostElementsBesideTeam) team_.reset();
    }
    const absl::InlinedVector<AllocatorAttributes, 8> attributes(kernel.num_outputs());
    params_.op_kernel = &kernel;
    params_.inputs = inputs;
    params_.output_attr_array = attributes.data();
    OpKernelContext context(&params_, kernel.num_outputs());
    kernel.Compute(&context);
    TF_RETURN_IF_ERROR(context.status());
    for (int i = 0; i < kernel.num_outputs(); ++i) {
      Tensor* output = context.mutable_output(i);
      if (!output) return absl::InternalError(absl::StrCat("Missing ", i, "-th output"));
      registers_[instruction.outputs[i]] = std::move(*output);
    }
    arguments_.clear();
    return absl::OkStatus();
  }

  // Helpers spin between a loop's kernels. So where loops run side by side on too few threads, each works alone.
  Team& team() {
    thread::ThreadPool* pool = context_->device()->tensorflow_cpu_worker_threads()->workers;
    if (running_.load(std::memory_order_relaxed) > 1 && running_ * 2 > pool->NumThreads()) {
      team_.reset();
      return alone_;
    }
    return team_ ? *team_ : team_.emplace(pool);
  }

  static inline std::atomic<int> running_{0};

  const Routine& routine_;
  const std::vector<LoopNode>& nodes_;
  OpKernelContext* const context_;
  Allocator* const allocator_;
  OpKernelContext::Params params_;
  std::vector<Tensor> registers_, arguments_;
  Frame frame_;
  std::vector<std::unique_ptr<Relaunch>> relaunches_;
  std::optional<Team> team_;
  Team alone_{nullptr};
};

class LoopOp : public AsyncOpKernel {
 public:
  explicit LoopOp(OpKernelConstruction* construction) : AsyncOpKernel(construction) {
    std::string serialized;
    OP_REQUIRES_OK(construction, ParseRoutine(GetNodeAttrString(def(), "routine"), &routine_, &serialized, &code_));
    TryGetNodeAttr(def(), "_packed", &packed_);
    TryGetNodeAttr(def(), "_polls", &polls_);
    GraphDef graph;
    OP_REQUIRES(construction, graph.ParseFromString(serialized) && Fits(graph.node(0)),
                absl::InvalidArgumentError("The `routine` attribute was made for other operands."));
    for (NodeDef& node : *graph.mutable_node()) OP_REQUIRES_OK(construction, Add(node, construction));
  }

  void Compute(OpKernelContext* context) override {
    // OP_REQUIRES_OK would abort an asynchronous op.
    context->SetStatus(LoopRun(routine_, code_.get(), nodes_, context).Run(packed_));
  }

  // The executor runs an op that has been quick so far ahead of others on one thread, but never times one that is
  // asynchronous. A loop that polls a variable may be waiting for just those others.
  AsyncOpKernel* AsAsync() override { return polls_ ? this : nullptr; }
  void ComputeAsync(OpKernelContext* context, DoneCallback done) override { Compute(context), done(); }

  // A routine that only makes or stacks a list is not worth waking a thread for.
  bool IsExpensive() override { return routine_.instructions.size() > 1; }

 private:
  // The routine's first node notes the types of its op.
  bool Fits(const NodeDef& note) const {
    const auto is_same = [&](const char* name) {
      return AreAttrValuesEqual(note.attr().at(name), def().attr().at(name));
    };
    return is_same("Tin") && is_same("Tout");
  }

  absl::Status Add(NodeDef& node, OpKernelConstruction* construction) {
    const bool is_planned = node.op() == "IpuKernel" || node.op() == "IpuStatefulKernel";
    OpKernel* kernel = nullptr;
    if (!node.op().empty()) {
      for (const char* name : {"config", "tally"}) {
        if (is_planned) (*node.mutable_attr())[name] = def().attr().at(name);
      }
      const OpDef* op;
      TF_RETURN_IF_ERROR(OpRegistry::Global()->LookUpOpDef(node.op(), &op));
      AddDefaultsToNodeDef(*op, &node);
      std::shared_ptr<const NodeProperties> properties;
      TF_RETURN_IF_ERROR(NodeProperties::CreateFromNodeDef(node, OpRegistry::Global(), &properties));
      Device* device = static_cast<Device*>(construction->device()->UnderlyingDevice());
      TF_RETURN_IF_ERROR(
          CreateNonCachedKernel(device, construction->function_library(), properties, TF_GRAPH_DEF_VERSION, &kernel));
    }
    const Plan* plan = is_planned ? &static_cast<PlannedOp*>(kernel)->plan() : nullptr;
    nodes_.push_back({std::unique_ptr<OpKernel>(kernel), plan, ListShortcut(node), UpdateShortcut(node.op()),
                      node.name()});
    return absl::OkStatus();
  }

  Routine routine_;
  std::shared_ptr<const char> code_;
  std::vector<int32_t> packed_;
  bool polls_ = false;
  std::vector<LoopNode> nodes_;
};

REGISTER_KERNEL_BUILDER(Name("IpuLoop").Device(DEVICE_CPU), LoopOp);

}  // namespace
}  // namespace ipu
