"""Who runs when and where: the queue, placement, pacing and quarantine."""
