"""Requests: their admission, when they stop, and their results."""
