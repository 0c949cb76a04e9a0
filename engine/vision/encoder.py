"""Rank 0's source of features. torch is imported when the first image needs it."""

import numpy as np

from engine.kernels.mapped_files import MappedFiles
from engine.layers.vision import Vision
from engine.placement.team import Team
from engine.vision.recent import RecentArrays


class Encoder:
    def __init__(self, vision: Vision, team: Team, files: MappedFiles) -> None:
        self._vision, self._files = vision, files
        gpu, counts = team.plans[0].gpu, [plan.threads.count for plan in team.plans]
        self._card = gpu.index if gpu else None
        # The other ranks are asleep meanwhile.
        self._threads = sum(counts) if team.shares else counts[0]
        self._recent = RecentArrays(vision.kept_bytes)

    def features(self, digest: bytes, pixels: np.ndarray) -> np.ndarray:
        from engine.vision import tower

        return self._recent.get(
            digest,
            lambda: tower.encode(self._vision, pixels, self._files, self._card, self._threads),
        )
