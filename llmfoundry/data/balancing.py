"""Evens out the ranks' work, where the cost of an example depends on which others are with it."""

from collections.abc import Callable, Sequence

import numpy as np

Cost = Callable[[Sequence[int]], int]

# A rank whose load is within this fraction of the mean is not worth rebalancing.
TOLERANCE = 0.02
_PARTNERS_TRIED = 8
_ITEMS_TRIED = 16
_EXCHANGES_PER_SHARE = 4


def even_out(shares: list[list[int]], cost: Cost) -> list[list[int]]:
    """Repeatedly swaps or moves one item between the busiest rank and a less busy one, while that lowers the load."""
    loads = np.array([cost(share) for share in shares])
    for _ in range(_EXCHANGES_PER_SHARE * len(shares)):
        *others, busiest = loads.argsort(kind="stable").tolist()
        if loads[busiest] <= (1 + TOLERANCE) * loads.mean() or len(shares[busiest]) == 1:
            break
        for partner in others[:_PARTNERS_TRIED]:
            traded = _best_trade(shares[busiest], shares[partner], cost)
            if max(new_loads := [*map(cost, traded)]) < loads[busiest]:
                (shares[busiest], shares[partner]), loads[[busiest, partner]] = traded, new_loads
                break
        else:
            break
    return shares


def _best_trade(heavy: list[int], light: list[int], cost: Cost) -> tuple[list[int], list[int]]:
    """Returns both shares after their best swap, estimated from what each item would change if it moved alone."""
    given, taken = ([[item] for item in share[:: -(-len(share) // _ITEMS_TRIED)]] for share in (heavy, light))
    taken.append([])

    def after_each_trade(share: list[int], leaving: list[list[int]], coming: list[list[int]]) -> np.ndarray:
        without = [cost(rest) if (rest := _traded(share, each, [])) else 0 for each in leaving]
        return np.add.outer(without, [cost(_traded(share, [], each)) for each in coming]) - cost(share)

    worst = np.maximum(after_each_trade(heavy, given, taken), after_each_trade(light, taken, given).T)
    row, column = np.unravel_index(worst.argmin(), worst.shape)
    return _traded(heavy, given[row], taken[column]), _traded(light, taken[column], given[row])


def _traded(share: list[int], leaving: list[int], coming: list[int]) -> list[int]:
    return sorted({*share, *coming}.difference(leaving))
