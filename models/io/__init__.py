"""Loading, saving and exporting weights."""
