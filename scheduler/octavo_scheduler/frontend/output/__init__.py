"""Turns the scheduler's tokens into answers for callers."""
