"""One run of a program: its start, its checks, its ``run.json`` and its files in ``--out``."""
