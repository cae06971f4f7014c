"""Where `init` finds weights: files, folders, the hub, or a seed."""
