"""A model's files: finding them, reading their tensors, and saving."""
