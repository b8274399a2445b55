"""The CuTe DSL kernels. They take addresses, and `offsets` as the tensor that names the device and stream."""
