"""Loads a rank's part of a model as the plan says, and runs ragged steps through it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from engine.kernels.cpu import CpuOps
from engine.kernels.exchange import Exchange
from engine.kernels.ops import SMALL_STEP, ExpertCounts, Ops
from engine.layers.base import Allotment, Source
from engine.layers.decoder import Decoder
from engine.layers.deferral import self_contained
from engine.placement.plan import Plan
from engine.placement.team import Team
from engine.placement.windows import widest_window, window_pages
from engine.runtime.image_inputs import DeepFeatures, image_features
from engine.runtime.inputs import StepInputs, StepShape, embedder
from engine.runtime.ram_watch import RamWatch
from engine.runtime.relay import FINISHED, HANDED_ON, HeadStep, PageMove, Relay, TeamMemory, Work
from engine.runtime.requests import PromptImage
from engine.runtime.speculation.draft_model import DraftModel
from engine.runtime.speculation.drafter import Drafter, warm_up
from engine.runtime.speculation.prediction_head import HeadStage, PredictionHead
from engine.runtime.stages import FinalStage, MiddleStage, Stage
from engine.runtime.step import Span, token_ids
from engine.runtime.whole_stage import WholeStage
from engine.runtime.window_pages import WindowPages
from engine.vision.encoder import Encoder

if TYPE_CHECKING:
    from engine.kernels.gpu import GpuOps


class ModelRunner:
    """Rank 0 calls `step`, and the others `follow`. A plan alone is a team of one.

    Every rank of a team must be constructed at the same time, as they warm up together.
    """

    def __init__(
        self,
        decoder: Decoder,
        team: Team | Plan,
        on_progress: Callable[[float], None] | None = None,
        rank: int = 0,
        memory: TeamMemory | None = None,
        *,
        whole: bool = True,
    ) -> None:
        """Unless the decoder is `whole`, other machines have some blocks, and perhaps the head."""
        self._has_head = decoder.vocabulary_size > 0
        self._team = team = team if isinstance(team, Team) else Team((team,))
        self._rank, self._plan = rank, team.plans[rank]
        self._relay = Relay(memory, decoder, team, rank) if memory else None
        plan, part = self._plan, team.part(decoder, rank)
        exchange = self._relay.exchange if self._relay else None
        cpu = CpuOps(
            plan.threads.count,
            plan.threads.processors,
            plan.step_tokens,
            pools=plan.threads.pools,
            copy_to_large_pages=plan.copy_to_large_pages,
            paged_share=plan.most_paged_share,
            exchange=exchange,
        )
        self._ram_watch = RamWatch(cpu.pager, plan, team.ranks) if cpu.pager else None
        gpu = self._gpu_ops(cpu, exchange) if plan.gpu else None
        ops: Ops = gpu or cpu
        self.replies: WholeStage | None = None
        self._main: FinalStage | MiddleStage
        if whole and gpu and plan.gpu and not (plan.gpu.first_block or self._relay):
            self._main = self.replies = WholeStage(gpu, cpu, part, plan, self._claim_kv)
        elif self._has_head and (exchange or rank == team.ranks - 1):
            self._main = FinalStage(ops, StepInputs(ops, part, plan), part, plan, bool(exchange))
        else:
            self._main = MiddleStage(ops, part, plan, bool(exchange))
        self._vocabulary = part.head.tokens
        self._head_stage = None
        if part.predictor and isinstance(self._main, FinalStage):
            self._head_stage = HeadStage(self._main, part, plan, bool(exchange))
        # Under tensor parallelism, rank 0's CPU runs the leading blocks for all.
        leads = plan.gpu and plan.gpu.first_block and not (exchange and rank)
        self._leading = MiddleStage(cpu, part, plan) if leads else None
        self._embed = self.replies.inputs.embed if self.replies else self._embedder(cpu, decoder)
        self._encoder = Encoder(decoder.vision, team, cpu.files) if decoder.vision else None
        self._deep = DeepFeatures(plan.step_tokens, decoder.hidden_size)
        self._load(part, gpu, on_progress or (lambda _: None))
        self._stages: list[Stage] = list(
            filter(None, (self._leading, self._main, self._head_stage))
        )
        self.drafter: Drafter | None = None
        if decoder.predictor:
            team_work = self._relay, self._leading_team, self._vocabulary
            self.drafter = PredictionHead(self._head_stage, cpu, decoder, plan, *team_work)
        elif decoder.draft and rank == 0:
            self.drafter = draft = DraftModel(ops, cpu, decoder, plan, self._claim_kv)
            self._stages.append(draft.stage)
        own_bytes = sum(len(rows.staged) for stage in self._stages for rows in stage.kv)
        self.page_bytes = len(self._relay.page) if self._relay else own_bytes
        own_bytes = sum(len(stage.states.staged) for stage in self._stages)
        self.state_bytes = len(self._relay.state) if self._relay else own_bytes
        self.kv_extent = plan.kv_pages
        self.lends_pages = any(each.gpu and each.gpu.borrows_slots for each in team.plans)
        if self._ram_watch:
            self._ram_watch.start()
        if plan.gpu and rank == 0:
            self._warm_up((decoder.predictor or decoder).residual_size)

    def step(self, spans: Sequence[Span], hidden: np.ndarray | None = None) -> np.ndarray:
        """`hidden` stands in for the embeddings. Without a head, the result is hidden states."""
        shape = StepShape.of(spans, self._plan)
        if hidden is None:
            ids = token_ids(spans)
            for rows in shape.images:
                ids[rows] = 0
            self._embed(ids)
            if shape.images:
                self._take_images(spans, shape)
        else:
            first = self._leading or self._main
            first.inputs.hidden[: shape.tokens] = hidden.reshape(shape.tokens, -1)
        with self._leading_team(list(spans)):
            self._run(spans, shape)
        if not self._has_head:
            last = self._relay.hidden if self._relay and self._team.cuts else self._main.result
            return last[: shape.tokens]
        return (self._relay.logits if self._relay else self._main.result)[: shape.outputs]

    def encode(self, image: PromptImage) -> np.ndarray:
        if self._encoder is None:
            raise ValueError("this model has no vision tower")
        return self._encoder.features(image.digest, image.pixels)

    def read_page(self, page: int) -> np.ndarray:
        return self._lead_move(PageMove(page, outward=True), np.empty(self.page_bytes, np.uint8))

    def write_page(self, page: int, contents: np.ndarray) -> None:
        self._lead_move(PageMove(page, outward=False), contents)

    def read_state(self, slot: int) -> np.ndarray:
        move = PageMove(slot, outward=True, of_state=True)
        return self._lead_move(move, np.empty(self.state_bytes, np.uint8))

    def write_state(self, slot: int, contents: np.ndarray) -> None:
        self._lead_move(PageMove(slot, outward=False, of_state=True), contents)

    def expert_counts(self) -> ExpertCounts | None:
        return self._main.ops.expert_counts()

    def follow(self) -> NoReturn:
        relay = self._relay
        if relay is None:
            raise ValueError("only a rank of a team can follow")
        while True:
            relay.begin_step()
            relay.await_rank(0 if relay.exchange else self._rank - 1, HANDED_ON)
            self.kv_extent, work = relay.read_order()
            self._claim_kv()
            if isinstance(work, PageMove):
                self._move(work, relay.own_part(work))
            elif isinstance(work, HeadStep):
                assert isinstance(self.drafter, PredictionHead)
                self.drafter.follow(work.spans)
            else:
                shape = StepShape.of(work, self._plan)
                first = self._leading or self._main
                first.inputs.hidden[: shape.tokens] = relay.hidden[: shape.tokens]
                for rows in shape.images:
                    self._deep.fill(rows, relay.deep_features[:, rows])
                self._run(work, shape)
            relay.announce(FINISHED)

    @contextmanager
    def _leading_team(self, work: Work) -> Iterator[None]:
        """Around rank 0's share of some work. On leaving, every rank has done its own."""
        if self._relay:
            self._relay.begin_step()
            self._relay.write_order(self.kv_extent, work)
        self._claim_kv()
        yield
        if self._relay:
            for rank in range(1, self._team.ranks):
                self._relay.await_rank(rank, FINISHED)

    def _take_images(self, spans: Sequence[Span], shape: StepShape) -> None:
        for rows, features in zip(shape.images, image_features(spans), strict=True):
            (self._leading or self._main).inputs.embed_image(shape, rows, features[0])
            self._deep.fill(rows, features[1:])
            if self._relay and len(self._relay.deep_features):
                self._relay.deep_features[:, rows] = features[1:]

    def _claim_kv(self) -> None:
        """Every rank comes here before it touches a page: only `kv_extent` of them are in use."""
        if windows := self._main.inputs.windows:
            windows.claim(self.kv_extent)
        self._main.ops.claim_kv(self.kv_extent)
        if self._ram_watch:
            self._ram_watch.make_room(pages=self.kv_extent)

    def _lead_move(self, move: PageMove, contents: np.ndarray) -> np.ndarray:
        relay = self._relay
        whole = (relay.state if move.of_state else relay.page) if relay else contents
        if relay and not move.outward:
            whole[:] = contents
        with self._leading_team(move):
            self._move(move, relay.own_part(move) if relay else contents)
        if relay and move.outward:
            contents[:] = whole
        return contents

    def _move(self, move: PageMove, contents: np.ndarray) -> None:
        if self._relay:
            self._relay.announce(HANDED_ON)
        start = 0
        kept = ([stage.states] if move.of_state else stage.kv for stage in self._stages)
        for rows in chain.from_iterable(kept):
            part = contents[start : start + len(rows.staged)]
            if not move.outward:
                rows.staged[:] = part
            rows.copy(move.page, move.outward)
            if move.outward:
                part[:] = rows.staged
            start += len(part)

    def _run(self, spans: Sequence[Span], shape: StepShape) -> None:
        main, relay, tokens = self._main, self._relay, shape.tokens
        self._deep.rows = shape.images
        if self._ram_watch:
            self._ram_watch.make_room(tokens=tokens)
        if self._leading:
            self._leading.inputs.describe(spans, shape)
            self._leading.run(shape)
            main.inputs.hidden[:tokens] = self._leading.result[:tokens]
        if relay and relay.exchange and self._rank == 0:
            relay.hidden[:tokens] = main.inputs.hidden[:tokens]
            relay.announce(HANDED_ON)
        main.inputs.describe(spans, shape)
        main.run(shape)
        self._deep.rows = ()
        if relay and isinstance(main, FinalStage):
            relay.logits[: shape.outputs, self._vocabulary] = main.result[: shape.outputs]
            if main.hidden is not None and not relay.exchange:
                relay.hidden.reshape(-1, main.hidden.shape[1])[:tokens] = main.hidden[:tokens]
        elif relay and not relay.exchange:
            relay.hidden[:tokens] = main.result[:tokens]
            relay.announce(HANDED_ON)

    def _embedder(self, cpu: CpuOps, decoder: Decoder) -> Callable[[np.ndarray], None]:
        embed, hidden = embedder(cpu, decoder), (self._leading or self._main).inputs.hidden
        return lambda tokens: embed(tokens, hidden[: len(tokens)])

    def _gpu_ops(self, cpu: CpuOps, exchange: Exchange | None) -> "GpuOps":
        from engine.kernels.gpu import GpuOps

        plan = self._plan
        assert plan.gpu is not None
        # Ranks on one card are time-sliced, so one that spins holds up the one that it waits for.
        # And a disk may take longer than a GPU can be let spin.
        wait = "host" if self._team.shares_a_card or cpu.pager else None
        ops = GpuOps(
            plan.gpu.index,
            cpu,
            plan.step_tokens,
            plan.gpu.arena_bytes,
            transient=plan.gpu.transient_bytes,
            wait=wait,
            exchange=exchange,
        )
        ops.hand_offs = dict(plan.gpu.speeds.hand_offs)
        return ops

    def _load(
        self, part: Decoder, gpu: "GpuOps | None", on_progress: Callable[[float], None]
    ) -> None:
        plan, team, rank = self._plan, self._team, self._rank
        first = plan.gpu.first_block if plan.gpu else 0
        blocks = self_contained(part.blocks[:first]) + self_contained(part.blocks[first:])
        if (rows := window_pages(blocks[first:], plan)) < plan.kv_pages:
            window = widest_window(blocks[first:])
            self._main.inputs.windows = WindowPages(self._main.ops, window, rows, plan)
        shares = team.expert_shares(rank, part)
        keeps_residual = rank == 0 or not team.shares
        levels = part.vision.levels if part.vision and keeps_residual else 0
        earlier = team.cuts[rank - 1] if team.cuts and rank else 0
        source = (Source.TAKEN if rank else Source.GIVEN) if team.mixes_cards else Source.OWN
        for index, (block, experts) in enumerate(zip(blocks, shares, strict=True)):
            later = self._head_stage if block.predictor else self._main
            stage = self._leading if index < first else later
            if gpu and block.predictor:
                gpu.mixtures.loads_head = True
            if stage:
                allotment = Allotment(plan.kv_pages, experts, keeps_residual, plan.state_slots)
                stage.load(block, allotment, Source.OWN if stage is self._leading else source)
                if (level := earlier + index + 1) < levels:
                    stage.layers[-1] = self._deep.after(stage.layers[-1], stage.ops, level)
            on_progress((index + 1) / len(part.blocks))

    def _warm_up(self, hidden_size: int) -> None:
        """Run each size of step with kernels of its own, so that no reply waits for a compile."""
        plan = self._plan
        for size, outputs in ((SMALL_STEP + 2, SMALL_STEP + 1), (2, 2), (1, 1)):
            tokens = min(size, plan.step_tokens, plan.context)
            self.step([Span([0] * tokens, 0, [0], min(outputs, tokens, plan.step_outputs))])
        if self.drafter:
            warm_up(self.drafter, hidden_size)
