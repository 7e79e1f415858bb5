"""Runs the scheduler's steps on a device, or on several under tensor parallelism."""
