"""`everyrank verify SCRIPT`: the same comparison, on a script that knows nothing of it."""
