"""The worker process: it holds weights and KV memory, and runs the steps it is sent."""
