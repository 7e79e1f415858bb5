"""Compares each kernel with the reference back end, before a worker reports ready.

Each kernel runs on the model's own shapes, both launched directly and replayed from a graph.
Small kernels are checked before the layers that use them, so a mismatch names the kernel at fault.
"""
