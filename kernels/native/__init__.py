"""The C++ kernels for CPUs: their sources, the build, and the functions that call them for each op."""
