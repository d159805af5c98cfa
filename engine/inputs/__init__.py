"""From the sources that a config names to the training and the held-out rows."""
