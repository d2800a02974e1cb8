"""Runs llama.cpp's quantizer for compare.py. Arguments: SOURCE TYPE FILE. With none, it lists the types."""

import ctypes
import sys

import llama_cpp

PREFIX = "LLAMA_FTYPE_MOSTLY_"


def quantize(source: str, type_name: str, file: str) -> None:
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, PREFIX + type_name)
    if llama_cpp.llama_model_quantize(source.encode(), file.encode(), ctypes.byref(params)):
        sys.exit("llama.cpp failed to quantize")


if __name__ == "__main__":
    if sys.argv[1:]:
        quantize(*sys.argv[1:])
    else:
        print(*(name.removeprefix(PREFIX) for name in dir(llama_cpp) if name.startswith(PREFIX)))
