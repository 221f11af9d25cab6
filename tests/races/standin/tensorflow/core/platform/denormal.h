#pragma once

namespace tensorflow::port {
struct ScopedFlushDenormal {};
}  // namespace tensorflow::port
