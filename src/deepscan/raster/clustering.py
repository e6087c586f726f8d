"""Clustering of neighboring tiles into surveys, so that no survey contains two flights."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from deepscan.geo.geometry import Array

#: Two clusters are one survey once this many of their overlaps match and none differs.
_MIN_MATCH_COUNT = 3
#: Two clusters that each conflict with this many others are taken to be dates of a time series, and
#: are not compared. This keeps the number of comparisons linear in the number of dates.
_MAX_CONFLICT_COUNT = 4


class TilePairs(NamedTuple):
    """The P pairs of tiles that are on one pixel grid, and that abut or overlap.

    Attributes:
        first: (P,) index of one tile.
        second: (P,) index of the other.
        offsets: (P, 2) integer position of the second tile, in the pixels of the first.
        overlap_areas: (P,) shared pixel count, or 0 if the overlap is too narrow to compare.
    """

    first: Array
    second: Array
    offsets: Array
    overlap_areas: Array


def cluster_tiles(
    paths: Sequence[str], pairs: TilePairs, compare_pair: Callable[[int], bool | None]
) -> list[list[int]]:
    """Merge neighboring tiles into clusters, except where their overlap shows two flights.

    A tile may abut the tiles of several flights, so pairs with similar paths are merged first.

    Args:
        paths: The path of each tile.
        pairs: The neighboring tiles.
        compare_pair: Given the index of an overlapping pair, returns whether it shows one survey,
            or `None` if there is no evidence. It is called about once for each tile.

    Returns:
        The ascending tile indices of each cluster of two or more tiles.
    """
    compare_pair = cache(compare_pair)
    first, second, areas = pairs.first.tolist(), pairs.second.tolist(), pairs.overlap_areas.tolist()
    overlaps = defaultdict(list)
    for pair in np.flatnonzero(pairs.overlap_areas).tolist():
        overlaps[first[pair]].append((second[pair], pair))
        overlaps[second[pair]].append((first[pair], pair))
    labels = list(range(len(paths)))
    members = {label: [label] for label in labels}
    conflicts: dict[int, set[int]] = defaultdict(set)

    def is_one_survey(smaller: int, larger: int) -> bool:
        match_count = 0
        shared_pairs = [
            pair
            for tile in members[smaller]
            for other_tile, pair in overlaps[tile]
            if labels[other_tile] == larger
        ]
        for pair in sorted(shared_pairs, key=lambda pair: -areas[pair]):
            is_match = compare_pair(pair)
            if is_match is False:
                return False
            match_count += bool(is_match)
            if match_count == _MIN_MATCH_COUNT:
                break
        return True

    for pair in _sort_pairs(paths, pairs).tolist():
        smaller, larger = labels[first[pair]], labels[second[pair]]
        if smaller == larger or larger in conflicts[smaller]:
            continue
        conflict_count = min(len(conflicts[smaller]), len(conflicts[larger]))
        if areas[pair] and conflict_count >= _MAX_CONFLICT_COUNT:
            continue
        if len(members[smaller]) > len(members[larger]):
            smaller, larger = larger, smaller
        if not is_one_survey(smaller, larger):
            conflicts[smaller].add(larger)
            conflicts[larger].add(smaller)
            continue
        for tile in members[smaller]:
            labels[tile] = larger
        members[larger] += members.pop(smaller)
        for other in conflicts.pop(smaller):
            conflicts[other].remove(smaller)
            conflicts[other].add(larger)
            conflicts[larger].add(other)
    return [sorted(tiles) for tiles in members.values() if len(tiles) > 1]


def _sort_pairs(paths: Sequence[str], pairs: TilePairs) -> Array:
    """Return the pair indices in descending order of the likelihood of being one survey.

    The order is by equal directory, then by the number of words and numbers that differ between the
    file names, then by distance in the input order.
    """
    token_ids: dict[str, int] = {}
    rows = []
    for path in paths:
        directory, _, name = path.replace("\\", "/").rpartition("/")
        tokens = [directory, *re.findall(r"\d+|[^\W\d_]+", name)]
        rows.append([token_ids.setdefault(token, len(token_ids)) for token in tokens])
    width = max(map(len, rows))
    table = np.array([row + [-1] * (width - len(row)) for row in rows], np.int32)
    differs = table[pairs.first] != table[pairs.second]
    return np.lexsort((np.abs(pairs.first - pairs.second), differs.sum(axis=1), differs[:, 0]))
