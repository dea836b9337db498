"""Cuts `tf.data` pipelines into a skeleton and work, and deals their batches to the ranks."""
