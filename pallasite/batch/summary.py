"""What a job reports when it ends."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BatchSummary:
    num_records: int  # in the output, which now has one for each prompt, unless `limit` left some out
    num_errors: int  # of those records
    num_resumed: int  # of those records, written by earlier runs
    num_input_tokens: int  # this and the next two are of this run alone
    num_generated_tokens: int
    seconds: float  # once the input was checked; loading the model counts
    num_cut_off: int = 0  # records whose answer ran out of tokens, errors among them
    num_remaining: int = 0  # prompts that `limit` left out

    def __str__(self) -> str:
        counts = f"{self.num_records - self.num_errors:,} answered, {self.num_errors:,} failed"
        if self.num_resumed < self.num_records:
            counts += f" ({self.num_resumed:,} of them in earlier runs)" if self.num_resumed else ""
        parts = [counts]
        if self.num_cut_off:
            parts.append(f"{self.num_cut_off:,} cut off by max_tokens")
        if self.num_remaining:
            parts.append(f"{self.num_remaining:,} left for a run without --limit")
        if self.num_resumed < self.num_records:
            tokens = f"{self.num_input_tokens:,} tokens read and {self.num_generated_tokens:,} generated"
            rate = self.num_generated_tokens / self.seconds
            parts.append(f"{tokens} in {self.seconds:,.1f} s, {rate:,.1f} generated a second")
        elif not self.num_remaining:
            parts.append("the job was already complete")
        return "; ".join(parts)
