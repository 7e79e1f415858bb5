"""The scheduler, which owns the request queue and the KV block tables, and its front ends."""
