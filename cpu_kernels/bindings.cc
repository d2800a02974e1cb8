// What a library exports. The handlers lie in a header for each kind of kernel, and are compiled here together because
// XLA's FFI header takes seconds to compile.
#include "bindings.h"

#include "allocation_bindings.h"
#include "attention_bindings.h"
#include "bfloat16_matrix_bindings.h"
#include "delta_rule_bindings.h"
#include "dense_attention_bindings.h"
#include "feed_bindings.h"
#include "latent_bindings.h"
#include "logits_bindings.h"
#include "low_rank_bindings.h"
#include "mamba_bindings.h"
#include "matmul_bindings.h"
#include "quantizing_bindings.h"
#include "recurrence_bindings.h"
#include "routing_bindings.h"
#include "rowwise_bindings.h"
#include "simd.h"
#include "threads.h"
#include "trained_term_bindings.h"

using namespace pallasite;

#pragma GCC visibility push(default)

extern "C" int pallasite_panel_width() { return kPanel; }
extern "C" void pallasite_set_threads(int count) { set_thread_count(count); }

#pragma GCC visibility pop
