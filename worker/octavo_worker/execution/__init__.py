"""Runs the scheduler's steps on one device. Start at `runner.py`."""
