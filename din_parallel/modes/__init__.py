"""The two ways to train on N ranks. Both are thin layers over `engine`."""
