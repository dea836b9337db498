"""Plans for replicate mode, in which every rank has a batch of its own.

A rank's loss is made an estimate of the whole job's: its sums over rows are scaled up by the
inverse of its share of the rows. The average of such estimates, weighted by those shares, is
the value on one device for any mixture of means, sums and penalties, and so is their gradient.
"""
