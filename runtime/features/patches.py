"""A request's patches of the residual stream, checked and laid out by position."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pallasite.model.config import ModelConfig
from pallasite.model.errors import RequestError
from pallasite.model.patch import RESIDUAL, Patch


class PatchedRow(NamedTuple):
    """What all the patches together do to one token at one depth."""

    vector: Float[np.ndarray, "width"]
    replaces: bool  # or else it is added


PatchedRows = Mapping[int, Mapping[int, PatchedRow]]  # by position, then by depth


def patched_rows(
    patches: Patch | Iterable[Patch], config: ModelConfig, prompt_length: int, num_read: int
) -> PatchedRows:
    """The model will read at most `num_read` tokens: the prompt, and every generated token but the last."""
    rows: dict[int, dict[int, PatchedRow]] = {}
    for patch in [patches] if isinstance(patches, Patch) else patches:
        depth = _checked_depth(patch, len(config.layers))
        given_positions = _checked_positions(patch, prompt_length, num_read)
        values = _checked_values(patch, config.width, given_positions, prompt_length)
        first_vector = values[0].copy()  # copies, so that later changes to the caller's array do not reach the request
        for position in {position + prompt_length if position < 0 else position for position in given_positions}:
            row = PatchedRow(values[position].copy() if len(values) > 1 else first_vector, replaces=not patch.add)
            by_depth = rows.setdefault(position, {})
            if patch.add and (earlier := by_depth.get(depth)):
                row = earlier._replace(vector=earlier.vector + row.vector)
            by_depth[depth] = row
    return rows


def position_salts(rows: PatchedRows) -> dict[int, bytes]:
    """For the prefix cache. A patch changes nothing before its position, so the pages there stay shared."""

    def salt(position: int) -> bytes:
        digest = hashlib.sha256()
        for depth, row in sorted(rows[position].items()):
            digest.update(b"%12d%8d%d" % (position, depth, row.replaces) + row.vector.tobytes())
        return digest.digest()

    return {position: salt(position) for position in rows}


def _checked_depth(patch: Patch, num_layers: int) -> int:
    if patch.site != RESIDUAL:
        raise _refusal(patch, f"cannot be a request's, which patches only {RESIDUAL!r}; use llm.model.inspect")
    if patch.layer in (-1, num_layers):
        raise _refusal(
            patch,
            "is at the last layer, whose hidden states have had the final norm and cannot be put back; "
            "patch an earlier layer, or use llm.model.inspect",
        )
    if not -num_layers - 1 <= patch.layer < num_layers:
        raise _refusal(patch, f"is outside the layers, which run from 0 (the embeddings) to {num_layers - 1}")
    return int(patch.layer) % (num_layers + 1)


def _checked_positions(patch: Patch, prompt_length: int, num_read: int) -> list[int]:
    """None is the whole prompt, as negative positions, since those too need values that are as long as the prompt."""
    if patch.positions is None:
        return list(range(-prompt_length, 0))
    try:
        positions = np.atleast_1d(patch.positions)
    except ValueError:
        positions = np.zeros((0, 0))
    if positions.dtype == bool and positions.shape in ((prompt_length,), (1, prompt_length)):
        return np.flatnonzero(positions).tolist()
    if positions.ndim > 1 or (positions.size and not np.issubdtype(positions.dtype, np.integer)):
        raise _refusal(patch, f"must have whole numbers as positions, or a mask of the prompt's {prompt_length} tokens")
    for position in positions.tolist():
        if not -prompt_length <= position < num_read:
            raise _refusal(
                patch,
                f"has the position {position}, but the prompt has {prompt_length} tokens, "
                f"and the model reads at most {num_read}",
            )
    return positions.tolist()


def _checked_values(
    patch: Patch, width: int, positions: list[int], prompt_length: int
) -> Float[np.ndarray, "rows width"]:
    """One row for all positions, or a row for each position of the sequence."""
    try:
        values = np.asarray(patch.values, np.float32)
    except (TypeError, ValueError):
        raise _refusal(patch, "has values that are not numbers") from None
    num_rows = values.shape[-2] if values.ndim > 1 else 1
    if values.shape not in ((), (width,), (num_rows, width), (1, num_rows, width)) or not num_rows:
        raise _refusal(patch, f"has values of the shape {values.shape}; give [{width}], or [tokens, {width}]")
    if not np.isfinite(values).all():
        raise _refusal(patch, "has NaN or infinity among its values")
    if num_rows > 1 and min(positions, default=0) < 0 and num_rows != prompt_length:
        raise _refusal(
            patch,
            f"has {num_rows} rows of values for a prompt of {prompt_length} tokens; "
            "give as many rows, one vector, or positions counted from the start",
        )
    if num_rows > 1 and (num_rows < prompt_length or num_rows <= max(positions, default=0)):
        needed = max(prompt_length, max(positions, default=0) + 1)
        raise _refusal(
            patch, f"has {num_rows} rows of values, but row p is for position p; give {needed}, or one vector"
        )
    return np.broadcast_to(values, (1, num_rows, width))[0]


def _refusal(patch: Patch, fault: str) -> RequestError:
    return RequestError(f"{patch} {fault}", param="patches")
