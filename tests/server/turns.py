"""What the tests of Messages and Responses share."""

import json

from latentserve.text.tools.formats import TOOL_FORMATS

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
RULES = "Answer from the tools only. " * 20  # longer than a page of the cache
calls = TOOL_FORMATS["glm47"].write


def read_events(response, adapter):
    """A stream's events as JSON, each checked against the client's own type."""
    assert response.status_code == 200 and response.text.endswith("\n\n"), response.text
    events = []
    for frame in response.text[:-2].split("\n\n"):
        name, data = frame.split("\n")
        event = json.loads(data := data.removeprefix("data: "))
        assert name == f"event: {event['type']}"
        adapter.validate_json(data, strict=True)
        events.append(event)
    return events


def chat_call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
