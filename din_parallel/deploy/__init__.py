"""Describing a job to a cluster: a request, a manifest or a batch script."""
