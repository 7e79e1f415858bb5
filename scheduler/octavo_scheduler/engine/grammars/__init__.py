"""The scheduler's side of the grammars' processes."""
