"""What a feature is: an object with a few hooks, which the loop calls around each step."""

from collections.abc import Set

from pallasite.runtime.execution.model_runner import Step
from pallasite.runtime.scheduling.plan import Chunk, StepPlan
from pallasite.runtime.scheduling.sequence import Sequence
from pallasite.runtime.scheduling.updates import SequenceUpdate


class Feature:
    """The hooks, in the order of their calls. None does anything unless it is overridden.

    The host usually plans a step before the tokens of the last one have reached it. Each `waits_` hook lets a feature
    say that it needs those tokens, at the price of a device that idles meanwhile.
    """

    def waits_before_planning(self, running: list[Sequence]) -> bool:
        """Asked of every feature once a step, so a feature may decide here what it will do in that step."""
        return False

    def before_planning(self) -> None:
        pass

    def takes_part_in(self, plan: StepPlan) -> bool:
        """Whether to call the hooks from here to `amend` for this step."""
        return False

    def before_forward(self, step: Step) -> None:
        pass

    def waits_before_sampling(self, plan: StepPlan) -> bool:
        return False

    def before_sampling(self, step: Step) -> None:
        """Runs on the host while the devices run the layers."""

    def waits_after_sampling(self, plan: StepPlan) -> bool:
        return False

    def amend(self, update: SequenceUpdate, chunk: Chunk, step: Step) -> SequenceUpdate:
        """Sees each sequence's update once the step's results have arrived, and returns it or another."""
        return update

    def forget(self, sequences: Set[Sequence]) -> None:
        """They have finished, or were aborted."""

    def warm_up(self) -> None:
        pass
