"""Speculative decoding: guesses at a sequence's next tokens, which one step verifies together."""
