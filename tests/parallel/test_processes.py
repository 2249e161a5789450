"""Real ranks over Gloo, on loopback: their answers, and what happens when one is lost."""

import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest

from latentserve import SamplingParams
from latentserve.engine.workers import cluster, nodes
from latentserve.engine.workers.cluster import Cluster
from latentserve.engine.workers.nodes import run_node
from latentserve.errors import ConfigError, EngineError
from latentserve.options import EngineOptions
from tests.server.harness import ENVIRONMENT, is_gone, serving, wait_for
from tests.support.ranks import DATA, EXPERT, PIPELINE, SMALL_ENGINE, TENSOR, small_llm, stored_model
from tests.support.tiny import assert_same, run

PROMPTS = [[3], list(range(130)), [9, 8, 7] * 6]
GREEDY = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=2)
ENDLESS = SamplingParams(max_tokens=500, ignore_eos=True)


def ranks_of(llm):
    return [psutil.Process(worker.process.pid) for worker in llm._core.executor._ranks.workers.values()]


def assert_like_one_device(llm, kind):
    with small_llm(kind) as alone:
        assert_same(run(llm, PROMPTS, GREEDY), run(alone, PROMPTS, GREEDY), 1e-4)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_shards_and_stages_on_loopback_until_closed():
    with small_llm("latent", **TENSOR | PIPELINE) as llm:
        ranks = ranks_of(llm)
        for rank in ranks:
            rank.send_signal(signal.SIGINT)  # as Ctrl-C in a terminal does
        assert_like_one_device(llm, "latent")
        addresses = {each.laddr.ip for rank in ranks for each in rank.net_connections("inet")}
        assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert all(map(is_gone, ranks))


def test_replicas_exchange_tokens_until_a_rank_is_killed():
    with small_llm("latent", **DATA | EXPERT) as llm:
        assert_like_one_device(llm, "latent")
        ranks = ranks_of(llm)
        threading.Timer(0.2, ranks[1].kill).start()
        began = time.monotonic()
        with pytest.raises(EngineError, match="Rank 1 was killed"):
            run(llm, [[1]] * 4, ENDLESS)
        assert time.monotonic() - began < 10 and all(map(is_gone, ranks))


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("SILENCE_SECONDS", "Rank 1 has been silent for 4 s"),
        pytest.param("STEP_SECONDS", "hung", marks=pytest.mark.slow),
    ],
)
def test_a_paused_rank_ends_all(limit, message, monkeypatch):
    monkeypatch.setattr(cluster, limit, 4)
    with small_llm("grouped", **TENSOR) as llm:
        ranks = ranks_of(llm)
        ranks[1].suspend()
        began = time.monotonic()
        with pytest.raises(EngineError, match=message):
            run(llm, [[1]], ENDLESS)
        assert time.monotonic() - began < 10 and all(map(is_gone, ranks))


@pytest.mark.slow
def test_a_refusal_of_the_ranks_reaches_the_user():
    before = psutil.Process().children()
    with pytest.raises(ConfigError, match="kv_offloading_size is too small"):
        small_llm("grouped", kv_offloading_size=1e-9, **TENSOR)
    assert psutil.Process().children() == before


def test_no_rank_outlives_a_killed_script_nor_runs_it_again(tmp_path):
    """The script has no guard for `__main__`, and is killed while its ranks are still starting."""
    script = tmp_path / "script.py"
    call = f"LLM({stored_model('grouped')!r}, **{SMALL_ENGINE | TENSOR})"
    script.write_text(f"from latentserve import LLM\nprint('began', flush=True)\n{call}")
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, env=ENVIRONMENT) as parent:
        try:
            wait_for(lambda: len(psutil.Process(parent.pid).children()) == 2, 120)
            ranks = psutil.Process(parent.pid).children()
            wait_for(lambda: all(rank.num_threads() > 1 for rank in ranks))
        finally:
            parent.kill()
        wait_for(lambda: all(map(is_gone, ranks)))
        assert parent.stdout.read() == b"began\n"


@contextmanager
def two_nodes():
    """Each started by its own command, the second one first."""
    options = SMALL_ENGINE | TENSOR | {"nnodes": 2, "master_port": free_port()}
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "latentserve.cli.main", "serve", stored_model("latent"), *flags, "--node-rank=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT) as second:
        try:
            with serving(stored_model("latent"), *flags) as server:
                yield server, second
        finally:
            second.kill()


def test_two_nodes_serve_and_shut_down_together():
    with small_llm("latent") as alone:
        (wanted,) = run(alone, PROMPTS[1:2], GREEDY)
    with two_nodes() as (server, second):
        reply = server.complete(PROMPTS[1], max_tokens=5, temperature=0, logprobs=0, extra_body={"ignore_eos": True})
        assert sum(reply.choices[0].logprobs.token_logprobs) == pytest.approx(
            wanted.outputs[0].cumulative_logprob, abs=1e-4
        )
        ranks = server.children + psutil.Process(second.pid).children()
        server.process.terminate()
        assert (server.process.wait(30), second.wait(30)) == (0, 0)
        assert len(ranks) == 3 and all(map(is_gone, ranks))


@pytest.mark.slow
def test_a_rank_lost_on_the_second_node_ends_an_idle_server():
    with two_nodes() as (server, second):
        (rank,) = psutil.Process(second.pid).children()
        rank.kill()
        assert server.process.wait(30) and second.wait(30)
        assert "Rank 1 on node 1 has died" in server.log and "Rank 1 on node 1 has died" in second.stderr.read()
        assert all(map(is_gone, server.children))


def node_options(**options):
    return EngineOptions(stored_model("grouped"), nnodes=2, master_port=free_port(), **TENSOR | options)


def test_nodes_with_different_options_are_refused_on_both_and_a_probe_is_ignored():
    options = node_options()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(Cluster(options).start)
        wait_for(lambda: any(each.laddr.port == options.master_port for each in psutil.Process().net_connections()))
        with socket.create_connection(("127.0.0.1", options.master_port)) as probe:
            probe.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        with pytest.raises(EngineError, match="Node 1 has seed=1, but node 0 has 0"):
            run_node(replace(options, node_rank=1, seed=1))
        with pytest.raises(ConfigError, match="Node 1 has seed=1"):
            first.result()


@pytest.mark.parametrize("name", ["GPU", "torch", "triton", "commit"])
def test_nodes_that_could_round_differently_are_refused(name, monkeypatch):
    options, settings = node_options(), nodes._settings
    assert name in settings(options)
    monkeypatch.setattr(nodes, "_settings", lambda options: settings(options) | {name: f"kind {options.node_rank}"})
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(Cluster(options).start)
        with pytest.raises(EngineError, match=f"Node 1 has {name}='kind 1', but node 0 has 'kind 0'"):
            run_node(replace(options, node_rank=1))
        assert isinstance(first.exception(), ConfigError)


def test_nodes_do_not_wait_for_ever(monkeypatch):
    monkeypatch.setattr(nodes, "JOIN_SECONDS", 0.3)
    options = node_options()
    with pytest.raises(EngineError, match="Node 1 has not joined"):
        Cluster(options).start()
    with (
        socket.create_server(("127.0.0.1", options.master_port)),
        pytest.raises(ConfigError, match="free master_port"),
    ):
        Cluster(options).start()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(EngineError, match="Node 0 has not answered"):
            run_node(replace(options, node_rank=1, master_port=deaf.getsockname()[1]))
