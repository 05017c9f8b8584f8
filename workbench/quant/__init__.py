"""From a float model, a recipe and statistics to a Q/DQ model."""
