"""Small C libraries that are preloaded into a process, for what Python cannot reach."""
