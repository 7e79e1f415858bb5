"""The scheduler process: it owns the request queue and the KV block tables."""
