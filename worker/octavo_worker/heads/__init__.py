"""What a step makes of its final hidden states: tokens and logprobs. Start at `sampler.py`."""
