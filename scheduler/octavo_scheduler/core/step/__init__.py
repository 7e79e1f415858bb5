"""One step for a worker. Each part packs its own fields of the message, and reads its results."""
