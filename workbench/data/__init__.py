"""Arrays, files and loaders, as checked batches."""
