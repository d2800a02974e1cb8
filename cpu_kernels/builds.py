"""The names of the kernels' builds, slowest first. CMakeLists.txt says what each is compiled with."""

INSTRUCTION_SETS = ("portable", "dotprod", "avx2", "avx_vnni", "avx512bw", "avx512", "avx512_bf16", "amx")
