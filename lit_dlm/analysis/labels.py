"""Names beside a plot's points, clear of the points, the lines and each other."""

import math
from collections.abc import Sequence
from itertools import pairwise, product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

DISTANCES = (7, 20, 34, 50, 68)  # in points. Beyond the first, a line leads to the name
ANGLES = (90, 270, 0, 180, 45, 135, 315, 225, 292, 248)
MARKER_RADIUS = 5


def name_points(panel: Axes, named: Sequence[tuple[Any, str, str]]) -> None:
    """Each (point, name, colour) takes the nearest free place, or else the least crowded. The panel has been drawn."""
    to_pixels, pixels_per_point = panel.transData.transform, panel.figure.dpi / 72
    taken = [Bbox([to_pixels(point)] * 2).padded(MARKER_RADIUS) for point, _, _ in named]
    paths = [np.asarray(line.get_xydata()) for line in panel.lines if line.get_linestyle() != "None"]
    paths += [segment for bars in panel.collections for segment in bars.get_segments()]  # type: ignore[attr-defined]
    strokes = [_dots(a, b) for path in paths if len(path) for a, b in pairwise(to_pixels(path))]
    # Long names have the fewest places to choose from.
    for point, name, colour in sorted(named, key=lambda item: -len(item[1])):
        text = panel.annotate(
            name, point, (0, 0), textcoords="offset points", color=colour, fontsize=8, in_layout=False
        )
        start, size = to_pixels(point), text.get_window_extent().size
        places = []
        for distance, angle in product(DISTANCES, ANGLES):
            direction = np.array([math.cos(math.radians(angle)), math.sin(math.radians(angle))])
            end = start + direction * distance * pixels_per_point
            # The side of the name that faces the point lies at the end of the line.
            corner = end + size * ((direction * 1.2).round() - 1) / 2
            box, leader = Bbox([corner, corner + size]).padded(2), _dots(start + direction * 1.5 * MARKER_RADIUS, end)
            crowding = 10 * box.count_overlaps(taken) + sum(bool(box.count_contains(dots)) for dots in strokes)
            crowding += 10 * (panel.bbox.count_contains(box.corners()) < 4)
            crowding += sum(bool(other.count_contains(leader)) for other in taken if not other.contains(*start))
            places.append((crowding, distance, corner, end, box, leader))
        _, distance, corner, end, box, leader = min(places, key=lambda place: place[0])
        text.set(position=(corner - start) / pixels_per_point, ha="left", va="bottom")
        taken.append(box)
        if distance > DISTANCES[0]:
            line = {"arrowstyle": "-", "color": colour, "linewidth": 0.5, "shrinkA": 0, "shrinkB": 3}
            offset = tuple((end - start) / pixels_per_point)
            panel.annotate("", point, offset, textcoords="offset points", arrowprops=line, in_layout=False)
            strokes.append(leader)


def _dots(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    return np.linspace(start, end, 60)
