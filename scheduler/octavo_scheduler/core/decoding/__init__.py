"""The ways of extending a request's sequences: sampling and beam search."""
