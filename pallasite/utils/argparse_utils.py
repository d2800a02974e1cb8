"""The argument parser of vLLM's scripts."""

import argparse
import sys
from typing import Any


class FlexibleArgumentParser(argparse.ArgumentParser):
    """It takes --max_tokens for --max-tokens, and the reverse."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        declared = {flag.replace("_", "-"): flag for flag in self._option_string_actions}

        def respelled(word: str) -> str:
            flag, equals, value = word.partition("=")
            return declared.get(flag.replace("_", "-"), flag) + equals + value

        return super().parse_known_args(list(map(respelled, sys.argv[1:] if args is None else args)), namespace)
