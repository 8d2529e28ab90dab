"""Which cells get new nodes: those where a call removes the most error."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lpigd_dist.interpolation.plot import Plot


@dataclass(frozen=True)
class Pace:
    """How readily nodes are asked for that the next round might have shown to be needless."""

    outrun: float  # no node is bought that gains this much less than one that has to wait for the next round
    strays: int  # sites of one cell that an audit may make nodes


FRUGAL, EAGER = Pace(8.0, 4), Pace(1000.0, 16)  # to save calls, and to save rounds


@dataclass
class Offer:
    plot: Plot
    picks: Iterator[tuple[float, int]]  # the cost that a node removes, and its site
    cost: float
    price: float  # calls a node
    room: int  # a cell grows by no more before it learns again, since its picks rest on what it has learnt


def buy(offers: Sequence[Offer], bearable: float, pace: Pace) -> None:
    """Take the nodes that remove most cost for their price, until what is left is `bearable`."""
    excess, least = sum(offer.cost for offer in offers) - bearable, 0.0
    # A cell's whole cost bounds its first gain, so most cells never start to pick.
    queue: list[tuple[float, int, int | None]] = [(-o.cost / o.price, index, None) for index, o in enumerate(offers)]
    heapq.heapify(queue)
    while queue and excess > 0:
        rate, index, site = heapq.heappop(queue)
        offer = offers[index]
        if -rate < least:
            break
        if site is not None:
            if len(offer.plot.pending) >= offer.room and site not in offer.plot.pending:
                least = max(least, -rate / pace.outrun)
                continue
            offer.plot.add([site])
            removed = offer.cost if offer.plot.nearly_all else min(-rate * offer.price, offer.cost)
            offer.cost, excess = offer.cost - removed, excess - removed
        if not offer.plot.nearly_all and (pick := next(offer.picks, None)):
            heapq.heappush(queue, (-pick[0] / offer.price, index, pick[1]))
