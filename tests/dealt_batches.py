"""Reads what real ranks have fetched in their training steps."""


def steps_of(batches_by_rank):
    """Return each step's batches. In the last one, an idle rank has only a copy of another's."""
    assert len({len(batches) for batches in batches_by_rank}) == 1
    *earlier, last = zip(*batches_by_rank)
    return [*earlier, [batch for rank, batch in enumerate(last) if batch not in last[:rank]]]


def records_of(batches_by_rank):
    return [record for step in steps_of(batches_by_rank) for batch in step for record in batch]
