// TensorFlow's inference of shapes, kept from drawing conclusions from ops that may not run.
#pragma once

#include "tensorflow/core/graph/graph.h"
#include "tensorflow/core/grappler/costs/graph_properties.h"
#include "tensorflow/core/grappler/grappler_item.h"

namespace ipu {

// `item` holds the definition of `graph`, and `properties` was made for it. It is left as it was.
void InferShapes(const tensorflow::Graph& graph, tensorflow::grappler::GrapplerItem& item,
                 tensorflow::grappler::GraphProperties& properties);

}  // namespace ipu
