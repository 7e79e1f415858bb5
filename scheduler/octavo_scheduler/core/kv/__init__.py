"""The KV cache's bookkeeping: the pool of blocks, the prefix cache and swap space."""
