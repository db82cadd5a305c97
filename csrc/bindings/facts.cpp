// What the compiler knew, for `backend_info`. It is compiled with the kernels' own flags.
#include <pybind11/pybind11.h>

PYBIND11_MODULE(widegauss_facts, module) {
#if defined(__AVX512F__)
  module.attr("instructions") = "avx512";
#elif defined(__AVX2__)
  module.attr("instructions") = "avx2";
#elif defined(__aarch64__)
  module.attr("instructions") = "neon";
#else
  module.attr("instructions") = "baseline";
#endif
#ifdef __clang__
  module.attr("compiler") = "clang " __clang_version__;
#else
  module.attr("compiler") = "gcc " __VERSION__;
#endif
}
