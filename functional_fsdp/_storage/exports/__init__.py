"""Whole weights for other tools: `export`, `named_weights`, and the files of an adopted model's `save_pretrained`."""
