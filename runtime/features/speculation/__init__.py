"""Speculative decoding: a drafter guesses a sequence's next tokens, and the ordinary step checks the guesses.

A guess is kept only if it equals the token that the model itself samples at that position, so the output is the
same as without speculation.
"""
