"""`Params`, its leaves, and what is computed over all of them: state dicts, norms and sums."""
