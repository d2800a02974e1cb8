"""How XLA's CPU runtime would walk a compiled program, read from its text."""

import re
from collections import deque

INSTRUCTION = re.compile(r"^\s*(?:ROOT )?(%\S+) = (?:\(.*?\)|\S+) ([\w-]+)\((.*?)\)", re.MULTILINE)
WITHOUT_KERNEL = {"get-tuple-element", "bitcast", "constant", "parameter", "tuple"}


def most_kernels_ready(compiled):
    """At one time, in any computation that is not itself a kernel, if they run in the order in which they get ready."""
    text = compiled.as_text()
    kernel_bodies = set(re.findall(r"calls=(%[\w.-]+)", text))
    computations = [each for each in text.split("\n\n") if each.strip() and each.split()[0] not in kernel_bodies]
    return max(_longest_queue(_inputs_of_kernels(each)) for each in computations)


def _inputs_of_kernels(computation):
    producers, inputs = {}, {}
    for name, opcode, operands in INSTRUCTION.findall(computation):
        producers[name] = set().union(*(producers[operand] for operand in re.findall(r"%[\w.-]+", operands)))
        if opcode not in WITHOUT_KERNEL:
            inputs[name], producers[name] = producers[name], {name}
    return inputs


def _longest_queue(awaited):
    ready, longest = deque(name for name in awaited if not awaited[name]), 0
    while ready:
        longest = max(longest, len(ready))
        done = ready.popleft()
        ready.extend(name for name in awaited if awaited[name] == {done})
        awaited = {name: inputs - {done} for name, inputs in awaited.items()}
    return longest
