"""An engine process whose core says what the test tells it to. It needs no torch, so it starts in a moment.

A request's `cache_salt` carries its script as JSON: `tokens` to say before the stop id, `burst` of them a step,
`delay` seconds a step, and a `fault`. Without tokens it repeats its prompt for ever.
"""

import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from latentserve.engine import process
from latentserve.protocol.control import EngineInfo, EngineStats
from latentserve.protocol.request import CoreRequest, TokenLogprobs, Update


def _logprobs(token, count):
    others = [other for other in range(count) if other != token]
    return TokenLogprobs(-0.5, 1, [token, *others][:count], [-0.5, *[float("-inf")] * len(others)][:count])


class _Sequence:
    def __init__(self, request):
        self.request, self.made = request, 0
        self.script = json.loads(request.cache_salt) if (request.cache_salt or "").startswith('{"script"') else {}
        self.script = self.script.get("script", {})
        tokens = self.script.get("tokens")
        self.tokens = itertools.cycle(request.prompt if tokens is None else [*tokens, *request.sampling.stop_ids[:1]])

    def step(self):
        request, sampling = self.request, self.request.sampling
        if self.script.get("fault") == "request":
            return Update(request.id, [], finish_reason="error", error="The grammar is too large.")
        if self.script.get("fault") == "model":
            return Update(request.id, [], finish_reason="error", error="The logits are NaN.", model_at_fault=True)
        if self.script.get("fault") == "engine":
            raise MemoryError("out of memory")
        update = Update(request.id, [])
        if not self.made:
            update.num_cached_tokens = 0
            if sampling.prompt_logprobs is not None:
                update.prompt_logprobs = [_logprobs(token, sampling.prompt_logprobs) for token in request.prompt[1:]]
        for token in itertools.islice(self.tokens, self.script.get("burst", 1)):
            update.token_ids.append(token)
            self.made += 1
            if token in sampling.stop_ids or self.made == request.max_tokens:
                update.finish_reason = "stop" if token in sampling.stop_ids else "length"
                break
        if sampling.logprobs is not None:
            update.logprobs = [_logprobs(token, sampling.logprobs) for token in update.token_ids]
        return update


class ScriptedCore:
    def __init__(self, options):
        time.sleep(float(os.environ.get("SECONDS_TO_START", 0)))
        vocab_size = json.loads(Path(options.model, "config.json").read_text())["vocab_size"]
        length = options.max_model_len or 4096
        self.info = EngineInfo(options.model, "llama", vocab_size, length, length, 1.0, 1, "cpu", "float32")
        self._options = options
        self._sequences = {}
        # Stands for the other ranks of a model on several GPUs. Nothing here ends it.
        self._rank = subprocess.Popen(["sleep", "600"])

    @property
    def has_work(self):
        return bool(self._sequences)

    def add(self, request: CoreRequest):
        self._sequences[request.id] = _Sequence(request)

    def abort(self, id):
        self._sequences.pop(id, None)

    def step(self):
        running = list(self._sequences.values())[: self._options.max_num_seqs]
        time.sleep(max(sequence.script.get("delay", 0) for sequence in running))
        updates = [sequence.step() for sequence in running]
        for update in updates:
            if update.finish_reason:
                self.abort(update.id)
        return updates

    def stats(self):
        running = min(len(self._sequences), self._options.max_num_seqs)
        experts = {1: [3, 4]} if self._options.enable_expert_metrics else None
        return EngineStats(running, len(self._sequences) - running, running / 1000, expert_tokens=experts)

    def prepare_grammars(self):
        pass

    def reset_prefix_cache(self):
        pass

    def close(self):
        pass


def serve():
    """`latentserve serve`, with this module as the engine process."""
    from functools import partial

    from latentserve.cli.main import main
    from latentserve.server import http, run

    run.serve = partial(run.serve, worker=__spec__.name)
    http._LAST_WORDS_SECONDS = 3  # a test on a busy machine needs longer to see /health fail
    main()


if __name__ == "__main__":
    serve() if sys.argv[1] == "serve" else process.main(ScriptedCore)
