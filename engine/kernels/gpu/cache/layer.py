"""A layer whose experts are cached."""

from dataclasses import dataclass

import numpy as np
import torch

from engine.kernels.gpu.cache.ledger import PINNED, Page
from engine.kernels.gpu.cache.store import Store
from engine.kernels.gpu.experts import ExpertType
from engine.kernels.gpu.routers import Router


@dataclass(eq=False)
class CachedLayer:
    kind: ExpertType
    store: Store
    page: Page
    number: int  # by which requests to the CPU name it
    shares: torch.Tensor
    most_slots: int
    slots: int  # with those on loan, whether they are available now or not
    drafts: bool = False  # it is a prediction head's, and so no part of the model's steps
    router: Router | None = None
    following: "CachedLayer | None" = None

    @property
    def pinned(self) -> np.ndarray:
        return self.page.host.role >= PINNED.value  # type: ignore[no-any-return]

    @property
    def foreseeable(self) -> "CachedLayer | None":
        """The next layer, if its router can run on this one's input."""
        other = self.following
        if other is None or other.drafts:
            return None
        alike = self.router and other.router and self.router.is_like(other.router)
        return other if alike else None
