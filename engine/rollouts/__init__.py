"""Sampling responses, and the records that follow each of them to the loss."""
