"""`shard`, and models that change after it."""
