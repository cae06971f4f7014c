"""`explain`, and the dry run that its figures come from."""
