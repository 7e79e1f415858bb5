"""The Triton kernels. The modules of the folder above launch them."""
