"""One step on one device. Nothing here waits for the device but `PendingResult.wait`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from latentserve.cache.storage import CacheLayout
from latentserve.cache.tensors import Cache
from latentserve.models.decoder import Decoder
from latentserve.ops.batch import Batch
from latentserve.ops.embedding.reference import embed
from latentserve.ops.runtime.dispatch import to_device, use_kernels
from latentserve.protocol.step import MOST_VERIFIED, Capacity, Masks, Plan, StepResult, Work
from latentserve.runner.graphs import Graph, Loaded, capture, graph_shapes, load, padding
from latentserve.runner.inputs import Outline, SampleRows, Shape, StepInputs, unpack
from latentserve.runner.logprobs import PendingLogprobs, to_host
from latentserve.runner.offload import HostMemory
from latentserve.runner.piecewise import SIZES, PiecewiseGraph, capture_piecewise
from latentserve.runner.sampler import Sampler

# Prompt logits are made this many rows at a time, so that a long prompt needs no more memory than a short one.
SCORED_ROWS = 256


@dataclass
class PendingResult:
    """A step's result while the device may still be working on it."""

    slots: list[int] = field(default_factory=list)  # of each row that was drawn from
    token_ids: Tensor | None = None
    score_tops: dict[int, int] = field(default_factory=dict)  # by row, in the order of `scores`
    logprobs: PendingLogprobs | None = None
    prompt_logprobs: dict[int, list[PendingLogprobs]] = field(default_factory=dict)
    done: torch.cuda.Event | None = None

    def wait(self) -> StepResult:
        if self.done is not None:
            self.done.synchronize()
        result = StepResult()
        if self.token_ids is not None:
            self._read_tokens(result, self.token_ids.tolist())
        if self.logprobs is not None:
            for (row, top), logprobs in zip(self.score_tops.items(), self.logprobs.read(), strict=True):
                del logprobs.top_ids[top:], logprobs.top_logprobs[top:]
                result.logprobs.setdefault(self.slots[row], []).append(logprobs)
        for slot, pieces in self.prompt_logprobs.items():
            result.prompt_logprobs[slot] = [logprobs for piece in pieces for logprobs in piece.read()]
        return result

    def _read_tokens(self, result: StepResult, token_ids: list[int]) -> None:
        result.token_ids = {slot: [token] for slot, token in zip(self.slots, token_ids, strict=True)}


class Runner:
    """A step is `forward`, then `sample`. In between, the host can work out what the grammars allow."""

    def __init__(
        self,
        decoder: Decoder,
        layout: CacheLayout,
        capacity: Capacity,
        *,
        vocab: int,
        max_length: int,
        device: torch.device,
        kernels: bool,
    ) -> None:
        self.decoder, self.capacity, self.max_length = decoder, capacity, max_length
        self.device, self.kernels, self.max_drafts = device, kernels, layout.max_drafts
        self.cache = Cache(layout, capacity, device)
        with self._computing():
            self.host = HostMemory(self.cache, capacity, device) if capacity.host_pages else None
        self.sampler = self._new_sampler(vocab)
        # A multiple of 16, so that kernels are compiled for one kind of stride whatever the length.
        columns = -(-max_length // (16 * capacity.page_size)) * 16
        self.page_table = torch.zeros(capacity.slots, columns, dtype=torch.int32, device=device)
        self.graphs: list[Graph] = []
        self.piecewise_graphs: dict[int, PiecewiseGraph] = {}  # by size, a power of two
        self._pending = self._new_pending()
        self._to_draw: tuple[Tensor, list[Work], SampleRows] | None = None

    def graph_shapes(self, token_budget: int) -> list[Shape]:
        slots = self.capacity.slots
        return graph_shapes(min(max(slots, min(slots * (self.max_drafts + 1), MOST_VERIFIED)), token_budget), slots)

    def capture_graphs(self, shapes: list[Shape]) -> None:
        def forward(packed: Tensor, shape: Shape) -> Tensor:
            return self.decoder.forward(self._batch(packed, shape, Outline(self.max_length)), self.cache)

        with self._computing():
            self.graphs = capture(shapes, forward, self.device)

    def capture_piecewise_graphs(self, token_budget: int) -> None:
        shapes = [Shape(size, 1) for size in SIZES if size <= token_budget]
        with self._computing():
            paddings = [self._batch(padding(shape, self.device), shape, Outline(1)) for shape in shapes]
            self.piecewise_graphs = capture_piecewise(self.decoder, self.cache, paddings)

    def forward(self, plan: Plan) -> None:
        with self._computing():
            self._prepare(plan)
            graphs = [] if plan.peer_has_prefill else self.graphs
            step = load(StepInputs(plan.work, plan.orders.cuts), graphs, self.device, plan.peer_tokens)
            hidden = self._run(step)
            if self.host:
                self.host.land()
            self._save(plan.orders.saves)
            if self.decoder.is_last:
                for work, span in zip(step.inputs.work, step.inputs.spans, strict=True):
                    if work.targets:
                        self._pending.prompt_logprobs[work.slot] = self._score_prompt(hidden[span.rows], work)
                self._prepare_draws(step, hidden)

    def sample(self, masks: Masks) -> PendingResult:
        if self._to_draw is not None:
            with self._computing():
                self._draw(*self._to_draw, masks)
        return self._close_step()

    def _new_sampler(self, vocab: int) -> Sampler:
        return Sampler(self.capacity.slots, vocab, self.device)

    def _new_pending(self) -> PendingResult:
        return PendingResult()

    def _close_step(self) -> PendingResult:
        pending, self._pending, self._to_draw = self._pending, self._new_pending(), None
        if self.device.type == "cuda":
            pending.done = torch.cuda.Event()
            pending.done.record()
        return pending

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with torch.inference_mode(), use_kernels(self.kernels):
            yield

    def _prepare(self, plan: Plan) -> None:
        if plan.orders.page_writes:
            slots, indices, pages = to_device(plan.orders.page_writes, self.device, torch.int64).unbind(1)
            self.page_table[slots, indices] = pages.int()
        if plan.admissions:
            self.sampler.admit(plan.admissions)
        if self.host and plan.orders.offload:
            self.host.start(plan.orders.offload)
        self.cache.copy_slots(plan.orders.restores)
        self.cache.copy_slots([(cut.slot, cut.snapshot) for cut in plan.orders.cuts])

    def _run(self, step: Loaded) -> Tensor:
        if step.graph is not None:
            step.graph.graph.replay()
            return step.graph.hidden
        batch = self._batch(step.packed, step.shape, step.inputs.outline)
        graph = self.piecewise_graphs.get(1 << (step.shape.tokens - 1).bit_length())
        return self.decoder.forward(batch, self.cache) if graph is None else graph.replay(batch)

    def _batch(self, packed: Tensor, shape: Shape, outline: Outline) -> Batch:
        last_tokens, page_size = self.sampler.state.last_tokens, self.capacity.page_size
        return unpack(packed, shape, outline, last_tokens, self.page_table, page_size)

    def _save(self, saves: list[tuple[int, int]]) -> None:
        self.cache.copy_slots(saves)

    def _prepare_draws(self, step: Loaded, hidden: Tensor) -> None:
        if step.inputs.sampled_work:
            draws = step.inputs.sample_rows(step.packed, step.shape)
            self._to_draw = self.decoder.logits(embed(draws.rows, hidden)), step.inputs.sampled_work, draws

    def _score_prompt(self, hidden: Tensor, work: Work) -> list[PendingLogprobs]:
        targets, top = to_device(work.targets, self.device), self.sampler.sampling(work.slot).prompt_logprobs or 0
        slices = zip(hidden[: len(targets)].split(SCORED_ROWS), targets.split(SCORED_ROWS), strict=True)
        return [PendingLogprobs(self.decoder.logits(rows), token_ids, top) for rows, token_ids in slices]

    def _draw(self, logits: Tensor, work: list[Work], draws: SampleRows, masks: Masks) -> Tensor:
        pending = self._pending
        pending.slots = [each.slot for each in work]
        tops = {row: self.sampler.sampling(slot).logprobs for row, slot in enumerate(pending.slots)}
        scored = {row: top for row, top in tops.items() if top is not None}
        if scored:
            rows = to_device(list(scored), self.device, torch.int64)
            raw_logits = logits[rows]  # a copy, since the sampler changes its logits
        token_ids = self.sampler.draw(logits, work, draws.slots, draws.positions, masks)
        pending.token_ids = to_host(token_ids)
        if scored:
            pending.score_tops = scored
            pending.logprobs = PendingLogprobs(raw_logits, token_ids[rows], max(scored.values()))
        return token_ids
