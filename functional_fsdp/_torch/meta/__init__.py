"""What `explain` needs to run a step on the `meta` device as another device would run it."""
