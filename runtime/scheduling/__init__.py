"""Deciding what each step computes, and taking in its tokens. It holds counts and page numbers, but no arrays."""
