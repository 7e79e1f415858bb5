"""A worker's start-up: choosing devices, reading weights and sizing the KV cache."""
