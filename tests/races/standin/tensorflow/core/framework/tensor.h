// A tensor of one number, whose count of references the sanitizer can see.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/status.h"

#define TF_RETURN_IF_ERROR(call) \
  if (absl::Status status = (call); !status.ok()) return status

namespace tensorflow {

struct Tensor {
  std::shared_ptr<int64_t> value;

  void* data() const { return value.get(); }
  bool SharesBufferWith(const Tensor& other) const { return value == other.value; }
};

}  // namespace tensorflow
