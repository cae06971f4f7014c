"""The front door: `shard`, the first Params, and models that change afterwards."""
