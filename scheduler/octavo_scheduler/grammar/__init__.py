"""The processes that compile grammars and compute their token masks, with llguidance."""
