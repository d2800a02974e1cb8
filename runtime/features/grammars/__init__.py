"""Structured output: from a schema or a grammar to the Lark that llguidance reads, at a bounded cost."""
