"""The workers, as the scheduler sees them over ZeroMQ."""
