"""What is around the library: its examples and its scripts."""
