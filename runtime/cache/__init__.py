"""The books of the KV cache: the pool of pages, each sequence's page tables, the prefix cache, and state slots."""
