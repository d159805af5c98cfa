"""Trying each shortcut on the model at hand, before it is trusted. One that fails is left out, with a warning."""
