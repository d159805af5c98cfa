"""Patches to other libraries' objects. CONTRIBUTING.md lists them, with those that live elsewhere."""
