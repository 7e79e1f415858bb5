"""The operations that a model is made of, on three back ends. Start at `interface`."""
