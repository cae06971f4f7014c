"""`save` and `load`, and the format that they share."""
