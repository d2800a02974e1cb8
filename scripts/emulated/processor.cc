// Stands in for cpu_kernels/processor.cc: a processor with every x86 instruction set, and Zen 5's own kernels.
#include "processor.h"

const bool pallasite::kIsAmd = true;
const bool pallasite::kIsZen5 = true;

#pragma GCC visibility push(default)
extern "C" int pallasite_can_run(const char*) { return true; }
extern "C" int pallasite_gains_from(const char*) { return true; }
#pragma GCC visibility pop
