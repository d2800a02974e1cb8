"""The training loop: steps, the held-out loss after each epoch, and checkpoints."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pallasite.finetuning.checkpoint import TrainingCheckpoint
from pallasite.finetuning.packing import Row, Schedule
from pallasite.finetuning.settings import FinetuneSettings
from pallasite.model.errors import OptionError
from pallasite.model.training.lora_training import LoRATrainer, TrainingState
from pallasite.progress import progress_bar


@dataclass
class Run:
    trainer: LoRATrainer
    state: TrainingState
    schedule: Schedule
    held_out: Sequence[Row]
    settings: FinetuneSettings
    identity: Mapping[str, Any]
    folder: Path | None  # for checkpoints
    verbose: bool
    say: Callable[[str], None]
    losses: list[float] = field(default_factory=list)  # of each step
    held_out_losses: list[float] = field(default_factory=list)  # before training, and after each epoch
    num_tokens: int = 0  # trained on by this process, padding apart
    seconds: float = 0.0  # that those steps took
    _saved_at: float = field(default_factory=time.monotonic)

    def resume(self, checkpoint: TrainingCheckpoint) -> None:
        self.state = TrainingState.from_arrays(checkpoint.arrays, len(checkpoint.losses))
        self.losses, self.held_out_losses = checkpoint.losses, checkpoint.held_out_losses
        self.say(f"Resuming after step {self.state.step:,} of {self.trainer.num_steps:,}.")

    def finish(self) -> None:
        try:
            if self.held_out and not self.held_out_losses:
                self.say(f"Held-out loss before training: {self._evaluate():.4f}.")
            first_step = 0
            for epoch in range(self.settings.epochs):
                steps = self.schedule.steps(epoch)
                self._train_epoch(epoch, steps, first_step)
                first_step += len(steps)
        except KeyboardInterrupt:
            if self.folder and self.state.step:
                self._save()
                self.say(f"Stopped after step {self.state.step:,}; run the same again to resume.")
            raise

    def _train_epoch(self, epoch: int, steps: Sequence[list[Row]], first_step: int) -> None:
        remaining = steps[self.state.step - first_step :]
        lacks_evaluation = bool(self.held_out) and len(self.held_out_losses) < epoch + 2
        if not remaining and not lacks_evaluation:
            return
        label = f"Epoch {epoch + 1} of {self.settings.epochs}"
        with progress_bar(label, self.verbose) as progress:
            progress(len(steps) - len(remaining), len(steps))
            for rows in remaining:
                self._step(rows)
                note = f"loss {self.losses[-1]:.3f}, {self.num_tokens / self.seconds:,.0f} tokens/s"
                progress(self.state.step - first_step, len(steps), note)
                if time.monotonic() - self._saved_at >= self.settings.checkpoint_seconds:
                    self._save()
        held_out = f", held-out loss {self._evaluate():.4f}" if self.held_out else ""
        self._save()
        self.say(f"{label}: loss {sum(self.losses[first_step:]) / len(steps):.4f}{held_out}.")

    def _step(self, rows: list[Row]) -> None:
        start = time.perf_counter()
        state, loss = self.trainer.step(self.state, list(self.schedule.packer.batches(rows)))
        if not math.isfinite(loss):
            raise OptionError(
                f"the loss or its gradient is not finite at step {state.step:,}; start again with a lower learning_rate"
            )
        self.losses.append(loss)
        self.state = state
        self.num_tokens += sum(len(example) for row in rows for example in row)
        self.seconds += time.perf_counter() - start

    def _evaluate(self) -> float:
        self.held_out_losses.append(self.trainer.loss(self.state, self.schedule.packer.batches(self.held_out)))
        return self.held_out_losses[-1]

    def _save(self) -> None:
        if self.folder:
            losses = self.losses[: self.state.step]  # Ctrl-C may come between a step's loss and its state
            TrainingCheckpoint(self.identity, self.state.arrays(), losses, self.held_out_losses).write(self.folder)
        self._saved_at = time.monotonic()
