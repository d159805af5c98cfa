"""From forks to log-probs: the layouts, the one forward pass, and the start-up check of its shortcuts."""
