"""The comparisons with the reference back end that a worker makes before it reports ready.

Each kernel runs on the model's own shapes, both launched directly and replayed from a graph.
Narrow checks come before those that build on them, so that a mismatch names the kernel at fault.
"""
