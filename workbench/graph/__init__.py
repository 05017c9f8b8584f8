"""The model, its layers and their names."""
