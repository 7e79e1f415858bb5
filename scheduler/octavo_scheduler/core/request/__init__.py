"""A request and its sequences, as data. Nothing here knows a worker or a step."""
