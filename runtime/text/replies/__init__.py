"""A chat reply's reasoning, content and tool calls. `formats.py` describes them; the rest is derived from that."""
