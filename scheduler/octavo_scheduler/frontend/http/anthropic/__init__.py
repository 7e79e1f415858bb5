"""Anthropic's Messages API, as a translation to and from our own messages."""
