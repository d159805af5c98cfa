"""Loading, scoring and sampling; every difference between model families. Internal; `engine` is the public API."""
