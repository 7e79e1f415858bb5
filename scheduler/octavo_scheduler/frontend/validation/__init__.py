"""Checks a request's fields, and turns it into what the scheduler runs."""
