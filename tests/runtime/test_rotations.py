import numpy as np

from engine.layers.decoder import Rotary
from engine.runtime.rotations import Rotations


def test_rows_hold_cosines_and_sines_however_the_table_grew():
    rotary = Rotary((1.0, 0.013, 1e-6), 1.2)
    table = Rotations(rotary, 100)
    for start, stop in (90, 129), (129, 130), (130_000, 130_100), (0, 700):
        angles = np.outer(range(start, stop), rotary.frequencies)
        expected = 1.2 * np.hstack([np.cos(angles), np.sin(angles)])
        np.testing.assert_allclose(table.between(start, stop), expected, rtol=0, atol=1e-7)


def test_tables_lie_side_by_side():
    parts = Rotary((1.0, 0.013)), Rotary((0.5, 0.1, 0.0))
    both = parts[0].beside(parts[1])
    rows = Rotations(both, 70).between(0, 70)
    for part, columns in zip(parts, both.tables, strict=True):
        np.testing.assert_array_equal(rows[:, columns], Rotations(part, 70).between(0, 70))
