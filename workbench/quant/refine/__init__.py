"""Accuracy without training. `refiner` builds a refined model, and `selection` finds the steps that help."""
