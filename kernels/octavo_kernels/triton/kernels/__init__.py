"""The Triton kernels. Only `backend` and `cache` launch them."""
