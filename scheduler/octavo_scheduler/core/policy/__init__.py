"""Who runs when: the queue, fairness, admission and quarantine."""
