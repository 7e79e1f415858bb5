"""The event loop around the core: its links to workers and front ends, and its metrics."""
