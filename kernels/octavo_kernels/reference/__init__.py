"""The torch back end: the oracle for the others, and the fallback. It is not batch-invariant."""
