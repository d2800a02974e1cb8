"""The books of the KV cache: the pool of pages, each sequence's page tables, and the prefix cache."""
