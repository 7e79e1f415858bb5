"""Reads a model's weight files, and builds a back end's layers from them."""
