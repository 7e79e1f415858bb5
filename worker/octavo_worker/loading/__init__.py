"""What a worker does before it serves: chooses devices, reads weights, sizes its cache."""
