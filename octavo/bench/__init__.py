"""Loads a server, and measures it: what `octavo bench` runs."""
