"""The C++ and CUDA sources, shipped as the package widegauss.csrc."""
