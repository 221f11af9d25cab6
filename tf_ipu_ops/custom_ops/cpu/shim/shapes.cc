// If any op needs an open size to equal another, TensorFlow takes that for a fact in the whole graph, even if the op
// is in a branch. So while it infers, each tensor enters an arm through an op that gives it open sizes of its own.
#include "shapes.h"

#include "absl/container/flat_hash_map.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/graph/tensor_id.h"

namespace ipu {
namespace {

using namespace tensorflow;

REGISTER_OP("IpuOwnSizes").Input("x: T").Output("y: T").Attr("T: type").SetShapeFn([](auto* context) {
  const shape_inference::ShapeHandle shape = context->input(0);
  std::vector<shape_inference::DimensionHandle> sizes;
  for (int axis = 0; axis < context->Rank(shape); ++axis) {
    const shape_inference::DimensionHandle size = context->Dim(shape, axis);
    sizes.push_back(context->ValueKnown(size) ? size : context->UnknownDim());
  }
  context->set_output(0, context->RankKnown(shape) ? context->MakeShape(sizes) : context->UnknownShape());
  if (const auto* held = context->input_handle_shapes_and_types(0)) {
    context->set_output_handle_shapes_and_types(0, *held);
  }
  return absl::OkStatus();
});

bool StartsArms(const Node& node) {
  const Node* test;
  return node.IsSwitch() && node.input_node(1, &test).ok() && !test->IsLoopCond();
}

}  // namespace

void InferShapes(const Graph& graph, grappler::GrapplerItem& item, grappler::GraphProperties& properties) {
  const int count = item.graph.node_size();
  absl::flat_hash_map<std::string, std::string> detours;  // By the name of an output, as an input spells it.
  for (const Node* node : graph.op_nodes()) {
    for (int i = 0; StartsArms(*node) && i < node->num_outputs(); ++i) {
      NodeDef& own = *item.graph.add_node();
      own.set_name(absl::StrCat(node->name(), "/_ipu_own_sizes_", i));
      own.set_op("IpuOwnSizes");
      own.add_input(TensorId(node->name(), i).ToString());
      (*own.mutable_attr())["T"].set_type(BaseType(node->output_type(i)));
      detours[i ? own.input(0) : node->name()] = own.name();
    }
  }
  std::vector<std::pair<std::string*, std::string>> changed;
  for (int i = 0; i < count && !detours.empty(); ++i) {
    for (std::string& input : *item.graph.mutable_node(i)->mutable_input()) {
      const auto found = detours.find(input);
      if (found != detours.end()) changed.emplace_back(&input, std::exchange(input, found->second));
    }
  }
  properties.InferStatically(true, false, false, false).IgnoreError();
  for (auto& [input, original] : changed) *input = std::move(original);
  item.graph.mutable_node()->DeleteSubrange(count, item.graph.node_size() - count);
}

}  // namespace ipu
