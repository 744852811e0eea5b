"""What every layer shares: the threat, the goal, replies and keyed randomness."""
