"""Every change that we make to another library's objects. docs/architecture.md lists them."""
