"""Comparing ops with the reference on seeded inputs: at a GPU's start-up, in the tests, and in the GPU scripts."""
