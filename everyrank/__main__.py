"""``python -m everyrank``."""

from everyrank.tools.cli import main

main()
