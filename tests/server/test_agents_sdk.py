"""openai-agents with its defaults, which speak the Responses API."""

import asyncio

import agents

from tests.server.harness import MODEL
from tests.server.reciter import ANSWER

agents.set_tracing_disabled(True)  # or it would send each run to OpenAI


def test_an_agent_finishes_a_tool_loop_streamed_and_not(reciter, monkeypatch):
    settings = {"OPENAI_BASE_URL": f"{reciter.url}/v1", "OPENAI_API_KEY": "secret", "OPENAI_DEFAULT_MODEL": MODEL}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    asked = []

    @agents.function_tool
    def weather(city: str) -> str:
        asked.append(city)
        return "sunny"

    async def run():
        """In one event loop, since the library keeps its connections."""
        agent = agents.Agent(name="Forecaster", instructions="Be brief.", tools=[weather])
        whole = await agents.Runner.run(agent, "Weather in Bern?")
        streamed = agents.Runner.run_streamed(agent, "Weather in Bern?")
        assert "tool_output" in [getattr(event, "name", None) async for event in streamed.stream_events()]
        return whole, streamed

    assert [(result.final_output, len(result.raw_responses)) for result in asyncio.run(run())] == [(ANSWER, 2)] * 2
    assert asked == ["Bern", "Bern"]
