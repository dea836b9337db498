"""Building Horovod for an environment, and checking that environment."""
