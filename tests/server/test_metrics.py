"""What dashboards, routers and log readers get."""

import pytest

from latentserve.options import EngineOptions
from latentserve.protocol.control import EngineInfo, EngineStats
from latentserve.server.metrics import Metrics
from tests.server.harness import serving, wait_for


def test_the_phases_of_a_request_add_up(server):
    def totals(suffix):
        names = ["request_queue_time", "request_prefill_time", "request_decode_time", "request_inference_time"]
        return [server.metric(f"vllm:{name}_seconds_{suffix}") for name in (*names, "e2e_request_latency")]

    counts, sums = totals("count"), totals("sum")
    server.complete(n=16, max_tokens=20, extra_body={"ignore_eos": True})  # twice as many as can run
    assert totals("count") == [count + 16 for count in counts]
    queue, prefill, decode, inference, whole = (new - old for new, old in zip(totals("sum"), sums, strict=True))
    assert min(queue, prefill, decode) > 0
    assert (prefill + decode, queue + inference) == pytest.approx((inference, whole))


def test_what_routers_read(server):
    assert server.metric("vllm:cache_config_info", block_size="64", num_gpu_blocks="24", cache_dtype="auto") == 1
    for _ in range(2):
        server.complete(list(range(100)), max_tokens=1)
    wait_for(lambda: server.metric("vllm:gpu_prefix_cache_hits_total") >= 64)
    server.wait_until_idle()
    hits, queries = (server.metric(f"vllm:gpu_prefix_cache_{name}_total") for name in ("hits", "queries"))
    assert hits == server.metric("vllm:prefix_cache_hits_total")
    assert queries == server.metric("vllm:prefix_cache_queries_total")
    assert server.metric("vllm:gpu_prefix_cache_hit_rate") == pytest.approx(hits / queries)
    for name, bound in (("e2e_request_latency", 7680), ("time_to_first_token", 2560), ("inter_token_latency", 40)):
        counted = server.metric(f"vllm:{name}_seconds_bucket", le=f"{bound}.0")
        assert counted == server.metric(f"vllm:{name}_seconds_count")


def test_requests_are_logged_only_if_asked_and_prompts_never(glm_folder, server):
    with serving(glm_folder, "--enable-log-requests", "--enable-log-outputs", "--max-log-len=5", scripted=True) as loud:
        script, headers = loud.script("a\nb\x1bcdef"), {"X-Request-Id": "mine"}
        usage = loud.complete("secret", temperature=0.5, extra_body=script, extra_headers=headers).usage
        began, ended = (line.split(" ", 3)[3] for line in loud.log.splitlines() if "Request '" in line)
        assert (
            began.startswith(f"Request 'mine': {usage.prompt_tokens} prompt tokens, temperature=0.5")
            and "secret" not in loud.log
        )
        assert ended.startswith("Request 'mine' ended (stop)") and ended.endswith(
            rf"{usage.completion_tokens} output tokens: 'a\nb\x1bc'"
        )
    server.complete()
    assert "Request '" not in server.log


def test_the_expert_cache_is_reported_only_with_its_option():
    def samples(gib):
        metrics = Metrics("m", lambda: EngineStats(expert_cache_queries=8, expert_cache_hits=6))
        metrics.describe_cache(EngineInfo("", "", 1, 1, 1, 1, 1, "cuda", ""), EngineOptions(cpu_offload_gb=gib))
        return {
            each.name: each.value for family in metrics.collect() for each in family.samples if "expert" in each.name
        }

    assert not samples(0)
    assert samples("auto") == {
        "latentserve:expert_cache_queries_total": 8,
        "latentserve:expert_cache_hits_total": 6,
        "latentserve:expert_cache_hit_rate": 0.75,
    }
