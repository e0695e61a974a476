"""Internal: the arithmetic. Each op has a PyTorch reference, a C++ kernel and, for GPUs, a Triton one."""
