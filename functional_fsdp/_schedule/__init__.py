"""What is gathered and reduced, and in which order. Nothing here communicates."""
