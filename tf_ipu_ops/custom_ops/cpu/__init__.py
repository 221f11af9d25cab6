"""The CPU back end: kernels become LLVM vector code, which a small C++ shim launches."""
