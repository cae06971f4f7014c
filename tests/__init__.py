"""The tests, in a folder for each layer of the source."""
