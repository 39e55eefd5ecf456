"""`everyrank verify SCRIPT`: the same trial, on a script that knows nothing of it."""
