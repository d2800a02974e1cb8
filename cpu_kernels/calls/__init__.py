"""The kernels as JAX functions, in a module for each kind. The C++ headers describe the layouts."""
