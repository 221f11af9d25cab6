// Hands each function's graph to the pass, once it is inlined and placed and before Grappler sees it.
//
// The pass is Python. Calling it from here deadlocks when another thread holds the GIL and waits for
// this one, so requests go through a queue that one Python thread serves, and are abandoned if it stalls.
#include "hook.h"

#include <dlfcn.h>
#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "export.h"
#include "shapes.h"
#include "tensorflow/core/common_runtime/graph_constructor.h"
#include "tensorflow/core/common_runtime/optimization_registry.h"
#include "tensorflow/core/public/session_options.h"

namespace ipu {
namespace {

using namespace tensorflow;

constexpr size_t kLargeConstantBytes = 1 << 14;
constexpr int kSmallFunctionNodes = 32;
constexpr auto kPulse = std::chrono::milliseconds(100);
constexpr int kMostMissedPulses = 50;  // Counted, not timed, so that a suspended process misses only one.
constexpr auto kWarningWait = std::chrono::seconds(2);

// `grappler/hook.py` has the same values.
enum class Topic : int64_t {
  kGraph,      // A GraphDef. Its library starts with the function's own signature.
  kRejection,  // Why TensorFlow rejected an answer.
  kFallbacks,  // The tally of a function that keeps falling back.
};

struct Request {
  Request(Topic topic, std::string message) : topic(topic), message(std::move(message)) {}

  const Topic topic;
  const std::string message;
  std::vector<int64_t> facts;   // See `Describe`.
  bool settled = false;         // Answered or abandoned.
  std::string answer;           // The rewritten GraphDef, or nothing if the graph stays as it is.
  int64_t tally = 0;            // The number under which its calls are counted, if they are.
};

struct Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::shared_ptr<Request>> waiting;
  std::shared_ptr<Request> current;
  int64_t pulses = 0, abandoned = 0;
  std::atomic<bool> open{false};
};
Queue& queue = *new Queue;  // Never destroyed: threads may be waiting on it at exit.
std::atomic<bool> everywhere{false};
thread_local bool is_server = false;

bool HoldsGil() {
  static const auto check = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "PyGILState_Check"));
  return check != nullptr && check();
}

void Submit(const std::shared_ptr<Request>& request) {
  std::unique_lock lock(queue.mutex);
  queue.waiting.push_back(request);
  queue.changed.notify_all();
  int64_t seen = queue.pulses, missed = 0;
  while (!queue.changed.wait_for(lock, kPulse, [&] { return !queue.open || request->settled; })) {
    missed = std::exchange(seen, queue.pulses) == queue.pulses ? missed + 1 : 0;
    if (missed < kMostMissedPulses) continue;
    ++queue.abandoned;
    break;
  }
  request->settled = true;
}

bool HasMark(const GraphOptimizationPassOptions& options, const char* name) {
  const auto nodes = (*options.graph)->op_nodes();
  return std::any_of(nodes.begin(), nodes.end(), [&](const Node* node) { return node->attrs().Find(name); });
}

bool HasFlag(const FunctionDef& function, const char* name) {
  const auto found = function.attr().find(name);
  return found != function.attr().end() && found->second.b();
}

bool IsWanted(const GraphOptimizationPassOptions& options) {
  if (!queue.open || is_server || options.function_def == nullptr) return false;
  const FunctionDef& function = *options.function_def;
  if (absl::StartsWith(function.signature().name(), "__wrapped__")) return false;  // A single eager op.
  if (HasFlag(function, "_XlaMustCompile") || HasFlag(function, "_tf_data_function") || HoldsGil()) return false;
  return everywhere || HasMark(options, "_ipu_options") || HasMark(options, "_ipu_formula");
}

bool IsHost(const Device* device) { return device->device_type() == DEVICE_CPU && device->IsLocal(); }

// The thread count, then for each node: whether it is stateful, whether it is on this process's CPU,
// its number of outputs, and the dtype, rank and sizes of each. A size below -1 names a symbol.
std::vector<int64_t> Describe(const GraphOptimizationPassOptions& options, grappler::GrapplerItem& item) {
  grappler::GraphProperties properties(item);
  InferShapes(**options.graph, item, properties);
  std::vector<int64_t> facts{1};
  absl::flat_hash_set<std::string> local;
  for (const Device* device : options.device_set->devices()) {
    if (!IsHost(device)) continue;
    local.insert(device->name());
    facts[0] = device->tensorflow_cpu_worker_threads()->num_threads;
  }
  const auto nodes = (*options.graph)->BuildNodeNameIndex();
  for (const NodeDef& def : item.graph.node()) {
    const Node& node = *nodes.at(def.name());
    facts.insert(facts.end(), {node.op_def().is_stateful(), local.contains(def.device()), node.num_outputs()});
    const auto& outputs = properties.GetOutputProperties(def.name());
    for (int i = 0; i < node.num_outputs(); ++i) {
      const bool ranked = i < static_cast<int>(outputs.size()) && !outputs[i].shape().unknown_rank();
      facts.insert(facts.end(), {node.output_type(i), ranked ? outputs[i].shape().dim_size() : -1});
      for (int axis = 0; ranked && axis < outputs[i].shape().dim_size(); ++axis) {
        facts.push_back(outputs[i].shape().dim(axis).size());
      }
    }
  }
  return facts;
}

// Tells the kernels how the function was to be optimized, and adds the node that counts its calls.
void Instrument(const GraphOptimizationPassOptions& options, int64_t tally) {
  Graph& graph = **options.graph;
  const Device* host = nullptr;
  Node* result = nullptr;  // Grappler drops whatever no result or effect of the function waits for.
  absl::flat_hash_set<std::string> effects;
  for (const auto& [name, node] : options.function_def->control_ret()) effects.insert(node);
  for (Node* node : graph.op_nodes()) {
    const std::string& op = node->type_string();
    if (op == "IpuKernel" || op == "IpuStatefulKernel" || op == "IpuLoop") {
      node->AddAttr("config", options.session_options->config.SerializeAsString());
      node->AddAttr("tally", tally);
    }
    const Device* device = host ? nullptr : options.device_set->FindDeviceByName(node->assigned_device_name());
    if (device && IsHost(device)) host = device;
    if (node->IsRetval() || effects.contains(node->name())) result = node;
  }
  if (host == nullptr || result == nullptr) return;
  NodeDef counter;
  counter.set_name(graph.NewName("ipu_count_call"));
  counter.set_op("IpuCountCall");
  counter.set_device(host->name());
  (*counter.mutable_attr())["tally"].set_i(tally);
  Node* node = graph.AddNode(std::move(counter)).value();
  node->set_assigned_device_name(host->name());
  graph.AddControlEdge(graph.source_node(), node);
  graph.AddControlEdge(node, result);
}

class Hook : public GraphOptimizationPass {
 public:
  absl::Status Run(const GraphOptimizationPassOptions& options) override {
    if (!options.is_function_graph) return absl::OkStatus();
    const bool rehearsal = HasMark(options, "_ipu_rehearsal");  // It must not run, whatever becomes of the pass.
    if (IsWanted(options)) Rewrite(options);
    return rehearsal ? absl::CancelledError("tf_ipu_ops explained this function.") : absl::OkStatus();
  }

 private:
  static void Rewrite(const GraphOptimizationPassOptions& options) {
    const Graph& graph = **options.graph;
    grappler::GrapplerItem item;
    graph.ToGraphDef(&item.graph, false);
    *item.graph.mutable_library() = options.flib_def->ReachableDefinitions(item.graph).ToProto();
    std::vector<int64_t> facts = Describe(options, item);

    // Large constants stay here, and of the library the pass needs only small functions.
    GraphDef& nodes = item.graph;
    absl::flat_hash_map<std::string, AttrValue> withheld;
    for (NodeDef& node : *nodes.mutable_node()) {
      node.clear_experimental_debug_info();
      if (node.op() != "Const" || node.attr().at("value").ByteSizeLong() < kLargeConstantBytes) continue;
      withheld[node.name()].Swap(&node.mutable_attr()->at("value"));
    }
    FunctionDefLibrary library;
    FunctionDef& self = *library.add_function();
    self.mutable_signature()->set_name(options.function_def->signature().name());
    *self.mutable_control_ret() = options.function_def->control_ret();
    for (const FunctionDef& function : nodes.library().function()) {
      if (function.node_def_size() <= kSmallFunctionNodes) *library.add_function() = function;
    }
    nodes.mutable_library()->Swap(&library);
    const auto request = std::make_shared<Request>(Topic::kGraph, nodes.SerializeAsString());
    if (request->message.empty()) return;
    request->facts = std::move(facts);

    Submit(request);
    if (request->answer.empty()) return request->tally ? Instrument(options, request->tally) : void();

    auto rewritten = std::make_unique<Graph>(graph.flib_def());
    GraphConstructorOptions construction;
    construction.allow_internal_ops = construction.expect_device_spec = true;
    absl::Status status = absl::InternalError("its result is not a graph");
    if (nodes.ParseFromString(request->answer)) {
      for (NodeDef& node : *nodes.mutable_node()) {
        const auto found = withheld.find(node.name());
        if (found != withheld.end()) (*node.mutable_attr())["value"].Swap(&found->second);
      }
      status = ConvertGraphDefToGraph(construction, std::move(nodes), rewritten.get());
    }
    if (status.ok()) {
      rewritten->SetConstructionContext(graph.GetConstructionContextInternal());
      options.graph->swap(rewritten);
      Instrument(options, request->tally);
    } else {
      Submit(std::make_shared<Request>(Topic::kRejection, status.ToString()));
    }
  }
};

REGISTER_OPTIMIZATION(OptimizationPassRegistry::POST_PLACEMENT, 100, Hook);

}  // namespace

// The wait is bounded because the pass may itself be waiting for the function, or Python be blocked.
void WarnOfFallbacks(std::string tally) {
  if (!queue.open) return;
  const auto request = std::make_shared<Request>(Topic::kFallbacks, std::move(tally));
  std::unique_lock lock(queue.mutex);
  queue.waiting.push_back(request);
  queue.changed.notify_all();
  if (is_server || HoldsGil()) return;
  queue.changed.wait_for(lock, kWarningWait, [&] { return !queue.open || request->settled; });
}

IPU_EXPORT void ipu_hook_open() {
  // A child has none of the threads that hold the mutex or wait, so it starts with a new, closed queue.
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] { new (&queue) Queue; });
  queue.open = true;
}

IPU_EXPORT void ipu_hook_close() {
  if (!queue.open.exchange(false)) return;
  std::lock_guard lock(queue.mutex);
  queue.changed.notify_all();
}

// Whether functions that carry neither options nor the package's ops are wanted too.
IPU_EXPORT void ipu_hook_everywhere(int64_t wanted) { everywhere = wanted; }

// Blocks until there is a request, and returns false once the hook is closed.
IPU_EXPORT int64_t ipu_hook_wait() {
  is_server = true;
  std::unique_lock lock(queue.mutex);
  queue.changed.wait(lock, [] { return !queue.open || !queue.waiting.empty(); });
  return queue.open;
}

// Shows that Python can run, and blocks until it is time to show that again. False once the hook is closed.
IPU_EXPORT int64_t ipu_hook_pulse() {
  std::this_thread::sleep_for(kPulse);
  std::unique_lock lock(queue.mutex);
  queue.changed.wait(lock, [] { return !queue.open || queue.current || !queue.waiting.empty(); });
  ++queue.pulses;
  return queue.open;
}

// How many requests have been abandoned since the last call.
IPU_EXPORT int64_t ipu_hook_abandoned() {
  std::lock_guard lock(queue.mutex);
  return std::exchange(queue.abandoned, 0);
}

// Takes the next request, unless it has been abandoned. Its buffers stay valid until it is answered.
IPU_EXPORT int64_t ipu_hook_accept(int64_t buffers[5]) {
  std::lock_guard lock(queue.mutex);
  if (queue.waiting.empty()) return false;
  const std::shared_ptr<Request> request = queue.waiting.front();
  queue.waiting.pop_front();
  if (request->settled) return false;
  queue.current = request;
  buffers[0] = reinterpret_cast<int64_t>(request->message.data());
  buffers[1] = request->message.size();
  buffers[2] = reinterpret_cast<int64_t>(request->facts.data());
  buffers[3] = request->facts.size() * sizeof(int64_t);
  buffers[4] = static_cast<int64_t>(request->topic);
  return true;
}

IPU_EXPORT void ipu_hook_answer(const char* graph, int64_t size, int64_t tally) {
  std::lock_guard lock(queue.mutex);
  if (!std::exchange(queue.current->settled, true)) {
    queue.current->answer.assign(graph, size);
    queue.current->tally = tally;
  }
  queue.current = nullptr;
  queue.changed.notify_all();
}

}  // namespace ipu
