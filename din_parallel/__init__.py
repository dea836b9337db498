"""Train an unmodified TensorFlow 1 script on N devices, with the result of one."""

__version__ = "0.1.0"
