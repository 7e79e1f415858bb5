"""The public API: checks requests, and answers them over gRPC and HTTP."""
