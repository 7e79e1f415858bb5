"""Reads and checks a JSON body, for any of the HTTP APIs."""
