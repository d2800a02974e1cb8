"""What a draw must choose, worked out with a sort in NumPy."""

import numpy as np


def sorted_choice(logits, noise, temperature, min_p, top_k, top_p):
    if not temperature:
        return logits.argmax()
    order = np.argsort(-logits, kind="stable")
    falling = logits[order].astype(np.float64)
    scores = (falling - falling[0]) / temperature
    first_of_tie = np.searchsorted(-falling, -falling)
    kept = (np.exp(scores) >= min_p) & (first_of_tie < (top_k or len(logits)))
    weights = np.exp(scores) * kept
    ahead = np.append(0, weights.cumsum())[first_of_tie]
    kept &= (ahead == 0) | (ahead < top_p * weights.sum()) | (top_p == 1)
    return order[np.where(kept, scores + noise[order], -np.inf).argmax()]
