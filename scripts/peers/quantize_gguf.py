"""Runs llama.cpp's quantizer for compare.py. Arguments: SOURCE TYPE FILE."""

import ctypes
import sys

import llama_cpp

if __name__ == "__main__":
    source, type_name, file = sys.argv[1:]
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{type_name}")
    if llama_cpp.llama_model_quantize(source.encode(), file.encode(), ctypes.byref(params)):
        sys.exit("llama.cpp failed to quantize")
