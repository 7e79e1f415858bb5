"""The experiments of the PagedAttention paper and of Anyscale's continuous batching study."""
