"""The private parts of `torch.compile`. Importing `dynamo` loads the compiler, which takes seconds."""
