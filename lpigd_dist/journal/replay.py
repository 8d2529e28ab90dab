"""Answering calls from what earlier runs wrote in the journal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lpigd_dist.calls import Calls, Indices, Replies
from lpigd_dist.journal.database import Journal
from lpigd_dist.journal.keys import KEY, Keys
from lpigd_dist.workers.gather import Gather, take_replies


@dataclass(frozen=True)
class StoredCalls:
    """The answered calls of these batches, read from the disk one batch at a time, as often as they are wanted.

    Failures are left out: their cause may go, and a resumed solver must be handed what the first one was.
    """

    journal: Journal
    batches: Sequence[int]

    def __iter__(self) -> Iterator[tuple[Calls, Replies]]:
        return ((calls, replies) for calls, replies in map(self.journal.answered, self.batches) if len(calls))


class Replay:
    """An index of the journal as it is now. The replies themselves stay on disk until they are asked for.

    A call that was made several times has several entries, and the n-th request for it gets the n-th of them.
    So a replay sees what the first run saw, also from a noisy oracle. A repeat must be a run that the solver has not
    seen, so it gets no entry from the batches that the solver was `handed`.
    """

    def __init__(self, journal: Journal, served: int = 0, handed: Sequence[int] = ()) -> None:
        self._journal = journal
        keys, batches, positions = [np.empty(0, KEY)], [np.empty(0, np.intp)], [np.empty(0, np.intp)]
        for batch, batch_keys, batch_positions in journal.batch_keys():
            keys.append(batch_keys)
            batches.append(np.full(len(batch_keys), batch))
            positions.append(batch_positions)
        all_keys = np.concatenate(keys)
        order = np.argsort(all_keys, kind="stable")
        self._keys = all_keys[order]
        self._batches = np.concatenate(batches)[order]
        self._positions = np.concatenate(positions)[order]
        self._requests = np.zeros(len(order), np.intp)  # kept at a key's first entry
        seen = self._keys[np.isin(self._batches, handed)]
        self._seen = np.bincount(np.searchsorted(self._keys, seen), minlength=len(order))  # kept there too
        self.served = served
        self.failed_batches: list[int] = []  # those whose failures were served, in that order

    def fill(self, gather: Gather, keys: Keys, repeat: bool) -> Indices:
        """Put in the replies that the journal has, and return the places of the other calls."""
        first = np.searchsorted(self._keys, keys, "left")
        entries = np.searchsorted(self._keys, keys, "right") - first
        known = np.flatnonzero(entries)
        turn = self._requests[first[known]]
        if repeat:
            turn = turn + self._seen[first[known]]
            known, turn = known[turn < entries[known]], turn[turn < entries[known]]
        first, entries = first[known], entries[known]
        self._serve(gather, known, first + np.minimum(turn, entries - 1))
        self._requests[first] += 1
        self.served += len(known)
        return np.delete(np.arange(len(keys)), known)

    def _serve(self, gather: Gather, places: Indices, entries: Indices) -> None:
        order = np.argsort(self._batches[entries], kind="stable")
        batches, starts = np.unique(self._batches[entries[order]], return_index=True)
        for batch, members in zip(batches.tolist(), np.split(order, starts[1:]), strict=False):
            outline, stored = self._journal.batch(batch)
            replies = take_replies(outline, stored, self._positions[entries[members]])
            gather.put(places[members], replies)
            if replies.failures:
                self.failed_batches.append(batch)
