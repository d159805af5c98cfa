"""Finding, loading, saving and exporting weights."""
