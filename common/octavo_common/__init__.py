"""What the scheduler and the worker share."""
