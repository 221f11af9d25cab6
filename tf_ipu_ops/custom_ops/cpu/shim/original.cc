#include "original.h"

#include <condition_variable>
#include <deque>
#include <optional>

#include "tensorflow/core/common_runtime/device_set.h"
#include "tensorflow/core/common_runtime/graph_constructor.h"
#include "tensorflow/core/common_runtime/optimization_registry.h"
#include "tensorflow/core/framework/function.h"
#include "tensorflow/core/grappler/optimizers/meta_optimizer.h"
#include "tensorflow/core/public/session_options.h"
#include "tensorflow/core/public/version.h"

namespace ipu {
namespace {

using namespace tensorflow;

// Hands an op's inputs to a graph, and the graph's results to the op.
class OpFrame : public CallFrameInterface {
 public:
  explicit OpFrame(OpKernelContext* context) : results(context->num_outputs()), context_(context) {
    for (int i = 0; i < context->num_inputs(); ++i) {
      const Tensor& input = context->input(i);
      is_ours_.push_back(input.dtype() != DT_RESOURCE &&
                         context->forward_input(i, OpKernelContext::Params::kNoReservation, input.dtype(),
                                                input.shape(), DEVICE_MEMORY, AllocatorAttributes()));
    }
  }

  size_t num_args() const override { return is_ours_.size(); }
  size_t num_retvals() const override { return results.size(); }
  absl::Status GetArg(int index, const Tensor** value) override {
    *value = &context_->input(index);
    return absl::OkStatus();
  }
  // An input that nothing else refers to is given away, so that it is overwritten or freed as early as in a plain graph.
  bool CanConsumeArg(int index) const override { return is_ours_[index]; }
  void ConsumeArg(int index, Tensor* value) override {
    *value = std::exchange(const_cast<Tensor&>(context_->input(index)), Tensor());
  }
  absl::Status SetRetval(int index, const Tensor& value) override {
    results[index] = value;
    return absl::OkStatus();
  }

  std::vector<Tensor> results;

 private:
  OpKernelContext* const context_;
  std::vector<bool> is_ours_;
};

// The jobs of one run of an executor. The op's own thread takes them and the inter-op pool helps, so that a pool whose
// threads are all in such ops cannot stall.
class Jobs : public std::enable_shared_from_this<Jobs> {
 public:
  explicit Jobs(Executor::Args::Runner pool) : pool_(std::move(pool)) {}

  absl::Status Run(Executor& executor, Executor::Args args) {
    args.runner = [this](Executor::Args::Closure job) { shared_from_this()->Add(std::move(job)); };
    executor.RunAsync(args, [self = shared_from_this()](const absl::Status& status) {
      std::lock_guard lock(self->mutex_);
      self->status_ = status;
      self->changed_.notify_one();
    });
    std::unique_lock lock(mutex_);
    has_started_ = true;
    while (true) {
      changed_.wait(lock, [&] { return status_ || !waiting_.empty(); });
      if (status_) return *status_;
      Work(lock);
    }
  }

 private:
  void Add(Executor::Args::Closure job) {
    std::unique_lock lock(mutex_);
    waiting_.push_back(std::move(job));
    changed_.notify_one();
    if (has_started_) CallHelper(lock);
  }

  void Work(std::unique_lock<std::mutex>& lock) {
    while (!waiting_.empty()) {
      const Executor::Args::Closure job = std::move(waiting_.front());
      waiting_.pop_front();
      CallHelper(lock);
      lock.unlock();
      job();
      lock.lock();
    }
  }

  // One at a time, as most jobs are over before a thread has woken.
  void CallHelper(std::unique_lock<std::mutex>& lock) {
    if (waiting_.empty() || std::exchange(is_helper_coming_, true)) return;
    lock.unlock();
    static thread_local bool is_calling = false;
    is_calling = true;
    pool_([self = shared_from_this()] {
      if (is_calling) return;  // There is no pool, or it is full.
      std::unique_lock lock(self->mutex_);
      self->is_helper_coming_ = false;
      self->Work(lock);
    });
    is_calling = false;
    lock.lock();
  }

  const Executor::Args::Runner pool_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Executor::Args::Closure> waiting_;
  bool has_started_ = false, is_helper_coming_ = false;
  std::optional<absl::Status> status_;
};

absl::Status ApplyGrappler(const SessionOptions& session, Device* device, const std::string& name,
                           FunctionLibraryDefinition* library, std::unique_ptr<Graph>* graph) {
  std::vector<std::string> results, kept;
  for (const Node* node : (*graph)->op_nodes()) {
    if (node->IsRetval()) {
      results.push_back(node->name());
    } else if (node->op_def().is_stateful() || node->attrs().Find("_ipu_keep")) {
      kept.push_back(node->name());
    }
  }
  DeviceSet devices;
  devices.AddDevice(device);
  grappler::GrapplerItem::OptimizationOptions options;
  options.allow_pruning_stateful_and_dataset_ops = false;
  options.is_eager_mode = true;
  return grappler::OptimizeGraph(results, kept, library, devices, device, session.config, name, options, graph);
}

// These put oneDNN's ops in place of TensorFlow's own.
absl::Status ApplyLastPasses(const SessionOptions& session, const Device* device, FunctionLibraryDefinition* library,
                             std::unique_ptr<Graph>* graph) {
  for (Node* node : (*graph)->op_nodes()) node->set_assigned_device_name(device->name());
  std::unordered_map<std::string, std::unique_ptr<Graph>> partitions;
  partitions[device->name()] = std::move(*graph);
  GraphOptimizationPassOptions options;
  options.session_options = &session;
  options.flib_def = library;
  options.partition_graphs = &partitions;
  options.is_function_graph = true;
  TF_RETURN_IF_ERROR(
      OptimizationPassRegistry::Global()->RunGrouping(OptimizationPassRegistry::POST_PARTITIONING, options));
  *graph = std::move(partitions[device->name()]);
  return absl::OkStatus();
}

}  // namespace

absl::Status Original::Run(OpKernelContext* context) {
  TF_RETURN_IF_ERROR(Build(context));
  OpFrame frame(context);
  Executor::Args args;
  args.step_id = context->step_id();
  args.step_container = context->step_container();
  args.call_frame = &frame;
  TF_RETURN_IF_ERROR(std::make_shared<Jobs>(*context->runner())->Run(*executor_, std::move(args)));
  for (size_t i = 0; i < frame.results.size(); ++i) context->set_output(i, std::move(frame.results[i]));
  return absl::OkStatus();
}

absl::Status Original::Build(OpKernelContext* context) {
  std::lock_guard lock(building_);
  if (executor_) return absl::OkStatus();
  const NodeDef& op = context->op_kernel().def();
  GraphDef nodes;
  SessionOptions session;
  if (!nodes.ParseFromString(GetNodeAttrString(op, "original")) ||
      !session.config.ParseFromString(GetNodeAttrString(op, "config"))) {
    return absl::InvalidArgumentError("The `original` or the `config` attribute is malformed.");
  }
  auto graph = std::make_unique<Graph>(OpRegistry::Global());
  GraphConstructorOptions options;
  options.allow_internal_ops = true;
  TF_RETURN_IF_ERROR(ConvertGraphDefToGraph(options, std::move(nodes), graph.get()));

  Device* device = static_cast<Device*>(context->device()->UnderlyingDevice());
  FunctionLibraryDefinition library(OpRegistry::Global(), FunctionDefLibrary());
  if (grappler_ == Grappler::kAsConfigured) {
    const absl::Status status = ApplyGrappler(session, device, op.name(), &library, &graph);
    if (!status.ok()) LOG(WARNING) << "The original nodes of " << op.name() << " run without Grappler: " << status;
  }
  TF_RETURN_IF_ERROR(ApplyLastPasses(session, device, &library, &graph));

  LocalExecutorParams params;
  params.device = device;
  params.create_kernel = [device](const auto& properties, OpKernel** kernel) {
    return CreateNonCachedKernel(device, nullptr, properties, TF_GRAPH_DEF_VERSION, kernel);
  };
  params.delete_kernel = DeleteNonCachedKernel;
  Executor* executor;
  TF_RETURN_IF_ERROR(NewLocalExecutor(params, *graph, &executor));
  executor_.reset(executor);
  return absl::OkStatus();
}

}  // namespace ipu
