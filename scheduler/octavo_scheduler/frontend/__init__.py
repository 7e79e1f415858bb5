"""A front end: serves gRPC and HTTP, and turns text into token ids and back."""
