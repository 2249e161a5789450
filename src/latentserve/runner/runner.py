"""One step on one device. Nothing here waits for the device but `PendingResult.wait`.

With speculation, a step verifies drafts, and then any drafter makes the next ones. How many a step accepted stays on
the device, in the `Frontier`, and the next step starts from there, so overlap scheduling works as without drafts.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from latentserve.cache.storage import CacheLayout
from latentserve.cache.tensors import Cache
from latentserve.models.decoder import Decoder
from latentserve.models.drafters import Drafter
from latentserve.models.dspark import DSpark
from latentserve.ops.batch import Batch
from latentserve.ops.embedding.reference import embed
from latentserve.ops.runtime.dispatch import to_device, use_kernels
from latentserve.ops.sampling.acceptance import Frontier, accept
from latentserve.protocol.step import LATE, MOST_VERIFIED, Capacity, Masks, Plan, Work
from latentserve.runner.block_drafter import BlockProposer
from latentserve.runner.drafter import Proposer, Verified
from latentserve.runner.graphs import Graph, LoadedStep, capture, graph_shapes, load, padding
from latentserve.runner.inputs import Outline, SampleRows, Shape, StepInputs, unpack
from latentserve.runner.offload import HostMemory
from latentserve.runner.piecewise import SIZES, PiecewiseGraph, capture_piecewise, padded_size
from latentserve.runner.results import PendingLogprobs, PendingResult, to_host
from latentserve.runner.sampler import Sampler

# Prompt logits are made this many rows at a time, so that a long prompt needs no more memory than a short one.
PROMPT_LOGITS_ROWS = 256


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
        drafter: Drafter | DSpark | None = None,
    ) -> None:
        """With `layout.max_drafts` but no `drafter`, the drafts come in the plans."""
        self.decoder, self.capacity, self.max_length = decoder, capacity, max_length
        self.device, self.kernels, self.max_drafts = device, kernels, layout.max_drafts
        self.cache = Cache(layout, capacity, device)
        with self._computing():
            self.host = HostMemory(self.cache, capacity, device) if capacity.host_pages else None
        self.sampler = Sampler(capacity.slots, vocab, device, self.max_drafts)
        # A multiple of 16, so that kernels are compiled for one kind of stride whatever the length.
        columns = -(-max_length // (16 * capacity.page_size)) * 16
        self.page_table = torch.zeros(capacity.slots, columns, dtype=torch.int32, device=device)
        self.frontier: Frontier | None = None
        self.proposer: Proposer | BlockProposer | None = None
        if self.max_drafts and decoder.is_last:
            self.frontier = Frontier(
                tokens=torch.zeros(capacity.slots, 1 + self.max_drafts, dtype=torch.int32, device=device),
                positions=torch.zeros(capacity.slots, dtype=torch.int32, device=device),
            )
            tables = self.cache, self.frontier, self.sampler.state, self.page_table
            if drafter:
                self.proposer = (
                    Proposer(drafter, *tables) if isinstance(drafter, Drafter) else BlockProposer(drafter, *tables)
                )
        self.graphs: list[Graph] = []
        self.dense_graphs: list[Graph] = []  # for steps whose contexts are so short that no indexer has to select
        self._dense_context = min(filter(None, (block.dense_context for block in decoder.blocks)), default=0)
        self.piecewise_graphs: dict[int, PiecewiseGraph] = {}  # by size
        self._held: dict[int, Tensor] = {}  # by slot: the logits, [vocabulary], whose mask was late
        # What `forward` leaves for `sample`:
        self._pending = PendingResult()
        self._to_sample: tuple[LoadedStep, Tensor, SampleRows] | None = None  # with the logits
        self._to_draft: tuple[LoadedStep, Tensor, Plan] | None = None  # with the hidden states

    def graph_shapes(self, token_budget: int) -> list[Shape]:
        slots = self.capacity.slots
        return graph_shapes(min(max(slots, min(slots * (self.max_drafts + 1), MOST_VERIFIED)), token_budget), slots)

    def capture_graphs(self, shapes: list[Shape], excerpt: Decoder) -> None:
        """`excerpt` has a block of each kind. It runs before each capture, as `recording` asks."""

        def forward(decoder: Decoder, context: int, packed: Tensor, shape: Shape) -> Tensor:
            return decoder.forward(self._batch(packed, shape, Outline(context)), self.cache)

        def graphs(context: int) -> list[Graph]:
            whole, rehearse = (partial(forward, decoder, context) for decoder in (self.decoder, excerpt))
            return capture(shapes, whole, self.device, rehearse)

        with self._computing():
            self.graphs = graphs(self.max_length)
            if 0 < self._dense_context < self.max_length:
                self.dense_graphs = graphs(self._dense_context)
            if self.proposer:
                self.proposer.capture_graphs(self.graphs, self.max_length)

    def capture_piecewise_graphs(self, token_budget: int, excerpt: Decoder) -> None:
        shapes = [Shape(size, 1) for size in SIZES if size <= token_budget]
        with self._computing():
            paddings = [self._batch(padding(shape, self.device), shape, Outline(1)) for shape in shapes]
            self.piecewise_graphs = capture_piecewise(self.decoder, excerpt, self.cache, paddings)

    def forward(self, plan: Plan) -> None:
        with self._computing():
            self._prepare(plan)
            inputs, graphs = StepInputs(plan.work, plan.orders.cuts, plan.peer_tokens), self.graphs
            if self.dense_graphs and inputs.outline.max_context <= self._dense_context:
                graphs = self.dense_graphs
            step = load(inputs, [] if plan.peer_has_prefill else graphs, self.device)
            if self.frontier:
                step.resume(self.frontier, lookahead=0)
            hidden = self._run(step)
            if self.host:
                self.host.finish()
            if self.proposer and plan.work:
                self._to_draft = step, hidden, plan
            else:
                self.cache.copy_slots(plan.orders.saves)
            if self.decoder.is_last:
                self._compute_logits(step, hidden)

    def sample(self, masks: Masks) -> PendingResult:
        with self._computing():
            verified = self._sample(*self._to_sample, masks) if self._to_sample else None
            if self._to_draft:
                self._draft(*self._to_draft, verified)
        return self._end_step()

    def sample_held(self, plan: Plan, masks: Masks) -> PendingResult:
        """The plan's admissions take the void tokens out of the penalties' counts."""
        with self._computing():
            if plan.admissions:
                self.sampler.admit(plan.admissions)
            logits = torch.stack([self._held.pop(work.slot) for work in plan.work])
            slots = to_device([work.slot for work in plan.work], self.device)
            positions = to_device([work.start for work in plan.work], self.device)
            rows = SampleRows(plan.work, slots[:0], slots, positions)  # they are rows of no batch
            sampled = self._sample_rows(logits, rows, masks)
            if self.max_drafts:  # no `accept` follows to count them
                self.sampler.state.counts[rows.slots, sampled] += 1
        return self._end_step()

    def _end_step(self) -> PendingResult:
        pending, self._pending, self._to_sample, self._to_draft = self._pending, PendingResult(), None, None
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
            for admission in plan.admissions:
                self._held.pop(admission.slot, None)
        if self.host and plan.orders.offload:
            self.host.start(plan.orders.offload)
        self.cache.copy_slots(plan.orders.restores)
        self.cache.copy_slots([(cut.slot, cut.snapshot) for cut in plan.orders.cuts])

    def _run(self, step: LoadedStep) -> Tensor:
        if step.graph is not None:
            step.graph.graph.replay()
            return step.graph.hidden
        batch = self._batch(step.packed, step.shape, step.inputs.outline)
        graph = self.piecewise_graphs.get(padded_size(step.shape.tokens))
        return self.decoder.forward(batch, self.cache) if graph is None else graph.replay(batch)

    def _batch(self, packed: Tensor, shape: Shape, outline: Outline) -> Batch:
        last_tokens, page_size = self.sampler.state.last_tokens, self.capacity.page_size
        return unpack(packed, shape, outline, last_tokens, self.page_table, page_size)

    def _compute_logits(self, step: LoadedStep, hidden: Tensor) -> None:
        for work, span in zip(step.inputs.work, step.inputs.spans, strict=True):
            if work.targets:
                self._pending.prompt_logprobs[work.slot] = self._prompt_logprobs(hidden[span.rows], work)
        if step.inputs.sampled_work:
            rows = step.verified_rows() if self.frontier else step.last_rows()
            self._to_sample = step, self.decoder.logits(embed(rows.batch_rows, hidden)), rows

    def _prompt_logprobs(self, hidden: Tensor, work: Work) -> list[PendingLogprobs]:
        targets, top = to_device(work.targets, self.device), self.sampler.sampling(work.slot).prompt_logprobs or 0
        chunks = zip(hidden[: len(targets)].split(PROMPT_LOGITS_ROWS), targets.split(PROMPT_LOGITS_ROWS), strict=True)
        return [PendingLogprobs(self.decoder.logits(rows), token_ids, top) for rows, token_ids in chunks]

    def _sample_rows(self, logits: Tensor, rows: SampleRows, masks: Masks) -> Tensor:
        pending = self._pending
        pending.slots = [each.slot for each in rows.work]
        tops = {row: self.sampler.sampling(slot).logprobs for row, slot in enumerate(pending.slots)}
        pending.top_counts = {row: top for row, top in tops.items() if top is not None}
        if pending.top_counts:
            wanted = to_device(list(pending.top_counts), self.device, torch.int64)
            raw_logits = logits[wanted]  # a copy, since the sampler changes its logits
        outcome = self.sampler.sample(logits, rows, masks)
        pending.sampled, sampled = to_host(outcome), outcome[0]
        if pending.top_counts:
            pending.logprobs = PendingLogprobs(raw_logits, sampled[wanted], max(pending.top_counts.values()))
        return sampled

    def _sample(self, step: LoadedStep, logits: Tensor, rows: SampleRows, masks: Masks) -> Verified | None:
        if late := {slot for slot, mask in masks.items() if mask == LATE}:
            masks = {slot: mask for slot, mask in masks.items() if slot not in late}
            firsts = {work.slot: row for row, work in reversed(list(enumerate(rows.work))) if work.slot in late}
            self._held |= {slot: logits[row].clone() for slot, row in firsts.items()}
        pending, sampled = self._pending, self._sample_rows(logits, rows, masks)
        if not self.frontier:
            return None
        token_ids, positions, _ = step.columns()
        runs = to_device(rows.runs, self.device)
        last_rows = accept(sampled, token_ids, positions, runs, self.frontier, self.sampler.state.counts)
        pending.runs, pending.last_rows = rows.runs, to_host(last_rows)
        return Verified(rows.batch_rows, sampled, last_rows)

    def _draft(self, step: LoadedStep, hidden: Tensor, plan: Plan, verified: Verified | None) -> None:
        assert self.proposer and self.frontier
        self.proposer.propose(step, hidden, verified)
        self._pending.proposals = {each.slot: each.proposals for each in step.inputs.sampled_work}
        self._pending.frontier_tokens = self.frontier.tokens.to("cpu", non_blocking=True, copy=True)
        self.cache.copy_slots(plan.orders.saves)  # only now, since the drafter writes to the slots too
