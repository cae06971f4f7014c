"""Units, and how quantised weights are split."""
