"""Octavo, an LLM serving engine. This package is what a user touches: commands and launcher."""
