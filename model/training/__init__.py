"""The differentiable model, and what uses it: research, calibrated rounding, pruning and distilling."""
