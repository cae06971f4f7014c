"""Plans and phases, with no tensor."""
