"""Measures the triton back end beside its card's own ceilings, on random weights."""
