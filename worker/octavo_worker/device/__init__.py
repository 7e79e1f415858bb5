"""One rank's device: its place among the ranks, and transfers to and from it."""
