"""Choosing tokens on the device, exactly, with no sort of the vocabulary."""
