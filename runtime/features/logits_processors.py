"""A caller's function between the head and the sampler."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pallasite.model.errors import RequestError
from pallasite.runtime.execution.model_runner import Step
from pallasite.runtime.features.feature import Feature
from pallasite.runtime.scheduling.plan import Chunk, StepPlan
from pallasite.runtime.scheduling.updates import SequenceUpdate

BAD_PROCESSOR = "logits_processor returned NaN or infinity, or banned every token, or the model overflowed; check it"


class LogitsProcessors(Feature):
    def takes_part_in(self, plan: StepPlan) -> bool:
        return any(chunk.sequence.params.logits_processor is not None for chunk in plan.chunks)

    def before_sampling(self, step: Step) -> None:
        for chunk in step.plan.chunks:
            if (processor := chunk.sequence.params.logits_processor) is not None:
                rows = step.processors.setdefault(processor, np.zeros(step.plan.num_logits, bool))
                # A prompt's own tokens are scored and not chosen, so no processor applies to them.
                rows[chunk.logits_rows] = np.array(chunk.logits_positions) + 1 >= chunk.sequence.num_prompt_tokens

    def amend(self, update: SequenceUpdate, chunk: Chunk, step: Step) -> SequenceUpdate:
        if isinstance(update.error, FloatingPointError) and update.sequence.params.logits_processor is not None:
            return update.failed(FloatingPointError(BAD_PROCESSOR))
        return update


def check_processor(processor: Callable[..., Any], vocab_size: int, max_length: int) -> None:
    """A function that failed in the step would fail every request there, so it is traced on admission."""
    logits = jax.ShapeDtypeStruct((2, vocab_size), np.float32)
    token_ids = jax.ShapeDtypeStruct((2, max_length + 1), np.int32)
    lengths = jax.ShapeDtypeStruct((2,), np.int32)
    try:
        hash(processor)
        result = jax.eval_shape(jax.vmap(processor), logits, token_ids, lengths)
    except Exception as error:  # it is the caller's code
        raise RequestError(
            f"logits_processor fails when JAX traces it ({error!r:.300}); "
            "give a function of (logits, token_ids, length) that jit and vmap accept",
            param="logits_processor",
        ) from error
    if getattr(result, "shape", None) != logits.shape:
        message = f"logits_processor must return one array of the shape of its logits, ({vocab_size},)"
        raise RequestError(message, param="logits_processor")
