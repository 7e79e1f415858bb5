"""Who runs when and where: the queue, placement, admission and quarantine."""
