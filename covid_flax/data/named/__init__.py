"""Corpora by name, through tensorflow-datasets and without TensorFlow."""
