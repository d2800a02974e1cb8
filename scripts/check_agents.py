"""Have several clients each finish a task of two tool calls, with nothing changed but the base URL.

    pip install langchain-openai openai-agents
    python scripts/check_agents.py                                    # a tiny model that recites the right calls
    python scripts/check_agents.py HuggingFaceTB/SmolLM3-3B --quantization int8

It starts `pallasite serve` on loopback, and passes it the flags that it does not know. If the clients are installed
elsewhere, name that environment's interpreter with --clients-python.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODEL_NAME, KEY = "agent", "unused"
INSTRUCTIONS = "Use the tools, one at a time. Never guess. Answer in one sentence. /no_think"
TASK = "Find Zoë's postcode, and then tell me the temperature there."
POSTCODE, DEGREES = "01310", "17"
MAX_TURNS = 4
# The second call needs the first one's result. A small model that may make both at once invents that result.
SETTINGS: dict[str, Any] = {"temperature": 0, "max_tokens": 96, "parallel_tool_calls": False}

calls_made: list[tuple[str, str]] = []


def find_postcode(person: str) -> str:
    """Find the postcode of a person's home."""
    calls_made.append(("find_postcode", person))
    return json.dumps({"postcode": POSTCODE})


def get_weather(postcode: str) -> str:
    """Get the temperature at a postcode."""
    calls_made.append(("get_weather", postcode))
    return json.dumps({"degrees": DEGREES})


FUNCTIONS: dict[str, Callable[..., str]] = {"find_postcode": find_postcode, "get_weather": get_weather}


def with_openai_sdk(url: str, streamed: bool = False) -> str | None:
    from openai import OpenAI

    def described(name: str, argument: str) -> Any:
        parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
        function = {"name": name, "description": FUNCTIONS[name].__doc__, "parameters": parameters}
        return {"type": "function", "function": function}

    chat = OpenAI(base_url=url, api_key=KEY).chat.completions
    messages: list[Any] = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": TASK}]
    tools = [described("find_postcode", "person"), described("get_weather", "postcode")]
    request = {"model": MODEL_NAME, "messages": messages, "tools": tools, **SETTINGS}
    for _ in range(MAX_TURNS):
        if streamed:
            with chat.stream(**request) as stream:
                message = stream.get_final_completion().choices[0].message
        else:
            message = chat.create(**request).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


def with_langchain(url: str) -> str | None:
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    tools = {name: tool(function) for name, function in FUNCTIONS.items()}
    model = ChatOpenAI(base_url=url, api_key=KEY, model=MODEL_NAME)
    bound = model.bind_tools(list(tools.values()), **SETTINGS)
    messages: list[Any] = [("system", INSTRUCTIONS), ("user", TASK)]
    for _ in range(MAX_TURNS):
        message = bound.invoke(messages)
        if not message.tool_calls:
            return message.text
        messages += [message, *(tools[call["name"]].invoke(call) for call in message.tool_calls)]
    return None


def with_agents_sdk(url: str, api: str, streamed: bool = False) -> str | None:
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(AsyncOpenAI(base_url=url, api_key=KEY), use_for_tracing=False)
    agents.set_default_openai_api(api)
    agent = agents.Agent(
        name="Assistant",
        instructions=INSTRUCTIONS,
        tools=[agents.function_tool(function) for function in FUNCTIONS.values()],
        model=MODEL_NAME,
        model_settings=agents.ModelSettings(**SETTINGS),
    )

    async def run() -> str | None:
        if not streamed:
            return (await agents.Runner.run(agent, TASK, max_turns=MAX_TURNS)).final_output
        result = agents.Runner.run_streamed(agent, TASK, max_turns=MAX_TURNS)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return asyncio.run(run())


CLIENTS: dict[str, Callable[[str], str | None]] = {
    "OpenAI SDK": with_openai_sdk,
    "OpenAI SDK, streamed": lambda url: with_openai_sdk(url, streamed=True),
    "LangChain": with_langchain,
    "OpenAI Agents SDK, on Responses (its default)": lambda url: with_agents_sdk(url, "responses"),
    "OpenAI Agents SDK, on Responses, streamed": lambda url: with_agents_sdk(url, "responses", streamed=True),
    "OpenAI Agents SDK, on chat": lambda url: with_agents_sdk(url, "chat_completions"),
}


def run_clients(url: str) -> int:
    num_failed = 0
    for name, client in CLIENTS.items():
        calls_made.clear()
        try:
            answer = client(url)
            used_both = [name for name, _ in calls_made] == list(FUNCTIONS) and calls_made[1][1] == POSTCODE
            finished = used_both and DEGREES in (answer or "")
        except Exception as error:  # the other clients' results are still wanted
            answer, finished = repr(error), False
        num_failed += not finished
        print(f"{'ok    ' if finished else 'FAILED'}  {name}: {calls_made}, then {answer!r}", flush=True)
    return 1 if num_failed else 0


def serve_to_clients(model: str | None, flags: list[str], clients_python: str) -> int:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from fixtures import scripted
    from server.launch import serving

    no_tracing = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
    environment = os.environ | no_tracing | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(model or scripted.write(Path(folder)), "--served-model-name", MODEL_NAME, *flags) as server,
    ):
        return subprocess.run([clients_python, __file__, "--url", f"{server.url}/v1"], env=environment).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="it must come before the server's flags")
    parser.add_argument("--clients-python", default=sys.executable)
    parser.add_argument("--url", help=f"only run the clients, against a server that has a model named {MODEL_NAME}")
    arguments, flags = parser.parse_known_args()
    return (
        run_clients(arguments.url)
        if arguments.url
        else serve_to_clients(arguments.model, flags, arguments.clients_python)
    )


if __name__ == "__main__":
    sys.exit(main())
