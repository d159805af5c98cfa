"""LoRA adapters: those that come with a model, the one that trains, and writing them as one."""
