"""Forcing accept counts: random weights would hardly ever accept a draft."""

from types import SimpleNamespace

import torch

from latentserve.runner.block_drafter import BlockProposer
from latentserve.runner.drafter import Proposer
from latentserve.scheduler.drafts import DraftPolicy
from latentserve.scheduler.scheduler import Scheduler
from tests.support.tiny import VOCAB, tiny_folder


def speculative(method, drafts, **keys):
    model = {"model": tiny_folder("grouped")} if method == "draft_model" else {}
    return {"method": method, "num_speculative_tokens": drafts, "back_off": False} | model | keys


class Scripts:
    """Whatever the drafter, a request's drafts come from the script of its seed."""

    def __init__(self, monkeypatch):
        self.by_seed = {}
        self.verdicts = []  # of each verified span: its true start, its drafts, and how many were accepted
        self.first_logits = {}  # the drafter's own, for the first draft after a step, by seed and position
        self.blocks = {}  # DSpark's own drafts and their logits (None in a graph), by seed and position
        self._script_blocks(monkeypatch)
        sample, add, finish = Proposer._sample, DraftPolicy.add, Scheduler.finish

        def scripted_sample(proposer, logits, slots, positions):
            sample(proposer, logits, slots, positions)
            places = list(zip(proposer._sampler_state.seeds[slots].tolist(), positions.tolist(), strict=True))
            if torch.equal(positions, proposer._frontier.positions[slots]):
                self.first_logits |= dict(zip(places, logits, strict=True))
            return slots.new_tensor([self.by_seed[seed][position + 1] for seed, position in places])

        def scripted_add(policy, sequence):
            add(policy, sequence)
            state, script = policy._states[sequence.request.id], self.by_seed[sequence.request.sampling.seed]
            if state.lookup:
                state.lookup = SimpleNamespace(guess=lambda count: script[len(sequence.tokens) :][:count])

        def noted_finish(scheduler, step, result):
            for work, sequence in zip(step.plan.work, step.sequences, strict=True):
                if work.drafts and not sequence.finished:
                    self.verdicts.append((len(sequence.tokens) - 1, work.drafts, len(result.token_ids[work.slot]) - 1))
            return finish(scheduler, step, result)

        monkeypatch.setattr(Proposer, "_sample", scripted_sample)
        monkeypatch.setattr(DraftPolicy, "add", scripted_add)
        monkeypatch.setattr(Scheduler, "finish", noted_finish)

    def _script_blocks(self, monkeypatch):
        """After the pass, so that it may be a graph's."""
        sample, propose = BlockProposer._sample, BlockProposer.propose

        def noted_sample(proposer, logits, *rest):
            vars(proposer).setdefault("noted", []).append(logits)
            return sample(proposer, logits, *rest)

        def scripted_propose(proposer, step, *rest):
            proposer.noted = []
            propose(proposer, step, *rest)
            for row, slot in enumerate(each.slot for each in step.inputs.sampled_work if each.proposals):
                seed, position = int(proposer._sampler_state.seeds[slot]), int(proposer._frontier.positions[slot])
                drafts = proposer._frontier.tokens[slot, 1:]
                logits = torch.stack([each[row] for each in proposer.noted]) if proposer.noted else None
                self.blocks[seed, position] = drafts.tolist(), logits
                drafts.copy_(torch.tensor(self.by_seed[seed][position + 1 :][: len(drafts)]))

        monkeypatch.setattr(BlockProposer, "_sample", noted_sample)
        monkeypatch.setattr(BlockProposer, "propose", scripted_propose)

    def add(self, seed, plain, right, vocab=VOCAB):
        """Drafts that follow the result `plain`, but for a wrong one after every `right` right ones."""
        output = plain.outputs[0].token_ids
        drafts = [token if index % (right + 1) else (token + 1) % vocab for index, token in enumerate(output)]
        self.by_seed[seed] = [*plain.prompt_token_ids, *drafts, *[3] * 40]

    @property
    def accept_counts(self):
        return {accepted for _, _, accepted in self.verdicts}
