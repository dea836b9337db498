"""Turns a purchase log into labelled rows, split by time.

A row asks whether a user's basket holds a candidate keyword, given what they bought before it.
A sampled basket gives two adjacent rows that share a history: one of its keywords, then a keyword
that it lacks.
"""

from typing import NamedTuple

import numpy as np
from records import DataError, Rows


class Purchases(NamedTuple):
    """A purchase log, as one integer array per column."""

    users: np.ndarray
    times: np.ndarray
    baskets: np.ndarray
    keywords: np.ndarray

    def select(self, which: np.ndarray) -> "Purchases":
        return Purchases(*(column[which] for column in self))


class Samples(NamedTuple):
    """Both splits. Their ids are indices into `user_ids` and `keyword_ids`."""

    train: Rows
    test: Rows
    user_ids: np.ndarray
    keyword_ids: np.ndarray
    popularity: np.ndarray  # Baskets before the cut, each shared equally among its keywords.


def sample_rows(
    purchases: Purchases, cut: int, history: int, train_rows: int, test_rows: int, seed: int
) -> Samples:
    """Draw training rows from baskets before time `cut`, and test rows from the others.

    Nothing from the cut onwards has any effect on the vocabulary, the popularity or the training
    rows: users and keywords that first appear later are dropped.
    """
    past = purchases.select(purchases.times < cut)
    user_ids, keyword_ids = np.unique(past.users), np.unique(past.keywords)
    known = purchases.select(
        np.isin(purchases.users, user_ids) & np.isin(purchases.keywords, keyword_ids)
    )
    renumbered = known._replace(
        users=np.searchsorted(user_ids, known.users),
        keywords=np.searchsorted(keyword_ids, known.keywords),
    )
    log = _Log(renumbered, len(keyword_ids))
    before_cut = log.purchases.times < cut
    # Weighted as positives are drawn, or a model could win by learning the difference alone.
    popularity = np.bincount(
        log.purchases.keywords[before_cut], 1 / log.basket_size[before_cut], len(keyword_ids)
    )

    random = np.random.RandomState(seed)
    train = log.draw("training", before_cut, train_rows, history, popularity, random)
    test = log.draw("test", ~before_cut, test_rows, history, popularity, random)
    return Samples(train, test, user_ids, keyword_ids, popularity)


class _Log:
    """Purchases ordered by user and time, each keyword once a basket."""

    def __init__(self, purchases: Purchases, keyword_count: int) -> None:
        ordered = purchases.select(np.lexsort(purchases[::-1]))
        self.purchases = ordered.select(_starts_run(*ordered))
        users, times, baskets, keywords = self.purchases
        self._keyword_count = keyword_count
        self._user_start = _run_start(users)
        # By time and not by basket, so that two baskets of one moment cannot see each other.
        self._history_end = _run_start(users, times)
        self._basket_start = _run_start(users, times, baskets)
        self.basket_size = np.bincount(self._basket_start)[self._basket_start]
        self._contents = self._basket_start * keyword_count + keywords

    def draw(
        self,
        split: str,
        in_split: np.ndarray,
        count: int,
        history: int,
        popularity: np.ndarray,
        random: np.random.RandomState,
    ) -> Rows:
        """Return `count` rows, made from distinct baskets among the purchases marked `in_split`."""
        has_history = self._history_end > self._user_start
        has_negative = self.basket_size < self._keyword_count
        usable = np.unique(self._basket_start[in_split & has_history & has_negative])
        if count > 2 * len(usable):
            raise DataError(
                f"Asked for {count} {split} rows, but the purchases give at most {2 * len(usable)}."
            )
        baskets = random.choice(usable, (count + 1) // 2, replace=False)
        positives = baskets + random.randint(self.basket_size[baskets])
        sources = np.repeat(positives, 2)[:count]
        labels = 1 - np.arange(count) % 2
        candidates = self.purchases.keywords[sources]
        candidates[1::2] = self._draw_negatives(sources[1::2], popularity, random)

        ends = self._history_end[sources]
        lengths = np.minimum(ends - self._user_start[sources], history)
        offsets = np.arange(history)
        is_real = offsets < lengths[:, None]
        histories = np.zeros((count, history), np.int64)
        histories[is_real] = self.purchases.keywords[((ends - lengths)[:, None] + offsets)[is_real]]
        return Rows(self.purchases.users[sources], candidates, labels, histories, lengths)

    def _draw_negatives(
        self, sources: np.ndarray, popularity: np.ndarray, random: np.random.RandomState
    ) -> np.ndarray:
        """Return, for each purchase, a keyword that its basket lacks.

        Drawn by popularity: uniform negatives are mostly rare keywords, which a model can reject
        without reading the history.
        """
        chances = popularity / popularity.sum()
        negatives = np.zeros(len(sources), np.int64)
        pending = np.arange(len(sources))
        while len(pending):
            negatives[pending] = random.choice(len(chances), len(pending), p=chances)
            drawn = self._basket_start[sources[pending]] * self._keyword_count + negatives[pending]
            nearest = np.minimum(np.searchsorted(self._contents, drawn), len(self._contents) - 1)
            pending = pending[self._contents[nearest] == drawn]
        return negatives


def _starts_run(*columns: np.ndarray) -> np.ndarray:
    """Mark the rows that differ from the one before in any column."""
    starts = np.ones(len(columns[0]), bool)
    starts[1:] = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    return starts


def _run_start(*columns: np.ndarray) -> np.ndarray:
    """Return, for each row, the index of the first row in its run of equal rows."""
    starts = _starts_run(*columns)
    return np.flatnonzero(starts)[np.cumsum(starts) - 1]
