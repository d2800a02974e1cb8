"""The names of the kernels' builds, slowest first. CMakeLists.txt says what each is compiled with."""

INSTRUCTION_SETS = ("portable", "dotprod", "avx2", "avx_vnni", "avx512bw", "avx512", "avx512_bf16", "amx")
BFLOAT16_BUILDS = ("avx512_bf16", "amx")  # they multiply bfloat16 faster than float32
FIXED_POINT_BUILDS = ("avx2", "avx_vnni", "avx512", "avx512_bf16")  # they multiply bfloat16 and fp8 weights as integers
INTEGER_CACHE_BUILDS = (*FIXED_POINT_BUILDS, "amx")  # they can keep the 16-bit cache as integers
UNPROVEN_BUILDS = ("amx",)  # their present code has not run on a real processor, so they check themselves first
