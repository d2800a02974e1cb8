"""Comparing ops with the reference on seeded inputs: at start-up, in the tests, and in the GPU scripts."""
