"""``everyrank simulate``: a script on any number of GPUs, from a machine that has none."""
