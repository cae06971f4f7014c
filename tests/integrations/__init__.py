"""Lightning, Fabric and the transformers Trainer."""
