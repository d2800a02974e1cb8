"""What the soak's clients do: they repeat known calls, draw new ones, leave early and make mistakes."""

import asyncio
import json
import random
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import httpx
import jsonschema
from answers import Answer, Fault, ask, connect
from calls import TEXT, Call, Menu

MISTAKES: list[tuple[int, dict[str, Any]]] = [
    (404, {"model": "another"}),
    (400, {"temperature": -1}),
    (400, {"n": 10_000}),
    (400, {"max_tokens": 10**9}),
    (400, {"prompt": [10**9]}),
    (400, {"prompt": "long " * 9_000}),
    (400, {"tools": [{"type": "function"}]}),
    (400, {"structured_outputs": {"regex": "("}}),
    (400, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "rock"}}}}),
]


@dataclass
class Tally:
    acts: Counter[str] = field(default_factory=Counter)
    answers: Counter[str] = field(default_factory=Counter)  # that came whole, by the kind of call
    num_tool_calls: int = 0
    faults: Counter[str] = field(default_factory=Counter)

    def count(self, call: Call, answer: Answer) -> None:
        self.answers[call.kind] += 1
        self.num_tool_calls += sum(len(choice.tool_arguments) for choice in answer.values())


@dataclass
class Client:
    url: str
    draws: random.Random
    known: list[tuple[Call, Answer]]  # seeded calls, each with its answer alone
    menu: Menu
    tally: Tally

    async def run(self) -> None:
        """Until it is cancelled."""
        acts, weights = [self.seeded, self.fresh, self.disconnect, self.mistake], [4, 3, 2, 1]
        async with connect(self.url) as http:
            while True:
                (act,) = self.draws.choices(acts, weights)
                try:
                    await act(http)
                    self.tally.acts[act.__name__] += 1
                except (Fault, httpx.HTTPError, ValueError, jsonschema.ValidationError) as error:
                    self.tally.faults[f"{act.__name__}: {type(error).__name__}: {str(error)[:300]}"] += 1
                    await asyncio.sleep(1)

    async def seeded(self, http: httpx.AsyncClient) -> None:
        index = self.draws.randrange(len(self.known))
        call, alone = self.known[index]
        if await self._whole_answer(http, call) != alone:
            raise Fault(f"the answer to seeded call {index}, a {call.kind}, differs from its answer alone")

    async def fresh(self, http: httpx.AsyncClient) -> None:
        await self._whole_answer(http, self.menu.draw(self.draws))

    async def disconnect(self, http: httpx.AsyncClient) -> None:
        """In the middle of a stream, or at a moment when the call may be read, queued or running."""
        call = self.menu.draw(self.draws)
        if self.draws.random() < 0.5:
            await ask(http, call, stream=True, leave_after=self.draws.randint(0, 9))
            return
        asking = asyncio.create_task(ask(http, call, stream=self.draws.random() < 0.5))
        try:
            await asyncio.wait([asking], timeout=10 ** self.draws.uniform(-2.5, 1))
            if asking.done():
                asking.result()
        finally:
            asking.cancel()
            await asyncio.wait([asking])

    async def mistake(self, http: httpx.AsyncClient) -> None:
        status, change = self.draws.choice(MISTAKES)
        content = json.dumps({"prompt": "a"} | change)
        wrong_field, cut_short, too_deep = (status, content), (400, content[:-1]), (413, "[" * 10**6)
        [(status, content)] = self.draws.choices([wrong_field, cut_short, too_deep], [20, 4, 1])
        response = await http.post(TEXT, content=content)
        if response.status_code != status or "error" not in response.json():
            raise Fault(f"{content[:80]} got {response.status_code}, not {status}")

    async def _whole_answer(self, http: httpx.AsyncClient, call: Call) -> Answer:
        answer = await ask(http, call, stream=self.draws.random() < 0.5)
        self.tally.count(call, answer)
        return answer
