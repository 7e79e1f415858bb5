"""Sends a generated reply, whole or as a stream, for any of the HTTP APIs."""
