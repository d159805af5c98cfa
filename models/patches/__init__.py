"""Every change that we make to another library's objects. CONTRIBUTING.md lists them."""
