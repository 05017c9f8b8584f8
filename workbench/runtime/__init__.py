"""Running a model and comparing outputs."""
