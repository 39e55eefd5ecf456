"""Small helpers that every other room may use. They import nothing of ours, and no torch."""
