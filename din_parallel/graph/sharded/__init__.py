"""Divides what the batch does not: variables, their updates, ragged entries and whole graphs.

The partition leaves these whole. `analysis` gives them `Owned` layouts by the same signatures,
`choice` says for which variables that pays, and `writer` puts it into a plan of either mode.
"""
