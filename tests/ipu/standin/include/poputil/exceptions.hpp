#pragma once

#include <stdexcept>
#include <string>

namespace poputil {

struct poplibs_error : std::runtime_error {
  explicit poplibs_error(const std::string &message) : std::runtime_error(message) {}
};

} // namespace poputil
