"""From forks to log-probs: the layouts, and the one forward pass."""
