"""The KV cache's bookkeeping: blocks, block tables, the prefix cache and swap space."""
