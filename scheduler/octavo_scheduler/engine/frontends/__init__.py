"""The front ends, as the scheduler sees them: child processes, each with a channel."""
