"""The GPU path: Triton kernels, CUDA graphs and sampling on the device. See docs/gpu.md."""
