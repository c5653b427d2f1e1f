"""Passes that are about TensorFlow by nature."""
