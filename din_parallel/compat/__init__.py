"""TF1 names on TensorFlow 2, and every difference between versions."""
