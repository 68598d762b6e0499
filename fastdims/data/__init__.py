"""From the files that users have to the batches that the model reads."""
