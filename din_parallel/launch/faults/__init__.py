"""Ends a job promptly, and says why, when a rank is lost or someone asks it to stop."""
