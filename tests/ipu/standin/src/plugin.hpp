// The C interface of the stand-in for Graphcore's plugin. TensorFlow 2.6 has another std::string than Poplar.
#pragma once

extern "C" {

// Loads and builds one custom op, or returns null and leaves the reason in plugin_error().
// `inputs` and `outputs` have a line for each tensor: TensorFlow's dtype, the storage, and the sizes of the axes.
// The storage is "variable", "constant", or "broadcast" for a view of a single element.
void *plugin_compile(const char *library, const char *symbol, const char *attributes, const char *inputs,
                     const char *outputs, int gradient_size, int gradient_index);
const char *plugin_error();
bool plugin_is_stateless(void *op);
int plugin_count_replica_identical(const char *library, const char *symbol, int input_count);
void plugin_run(void *op, const void *const *inputs, void *const *outputs);

// A line for each op run since the last call: "symbol|metadata flags|step,step".
const char *plugin_take_log();
}
