"""Keras models and TensorFlow SavedModels → Model."""
