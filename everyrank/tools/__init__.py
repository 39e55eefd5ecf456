"""What only the ``everyrank`` command uses. Nothing outside this folder imports it."""
