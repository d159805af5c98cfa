"""What the commands at the top of `engine/` do once their arguments are parsed."""
