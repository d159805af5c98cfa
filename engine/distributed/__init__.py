"""What a step works with, on any number of ranks: collectives, micro-batches, frozen scores and updates."""
