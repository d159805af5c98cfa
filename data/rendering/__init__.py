"""From examples to token ids and media tensors. The model's own chat template is the only authority on format."""
