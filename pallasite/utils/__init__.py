"""What scripts import from `vllm.utils`, or in newer releases from `vllm.utils.argparse_utils`."""

from pallasite.utils.argparse_utils import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
