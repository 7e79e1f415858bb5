"""The HTTP server: its connections, probes and errors."""
