"""Other programs do not honour the output's lock."""

import pytest

from pallasite import BatchError, SamplingParams
from pallasite.batch.output import Output

PROMPTS = 6


def replace(path):
    """As `sed -i` and most editors save."""
    copy = path.with_name("copy")
    copy.write_bytes(path.read_bytes())
    copy.replace(path)


CHANGES = {"replaced": replace, "removed": lambda path: path.unlink(), "emptied": lambda path: path.write_text("")}


@pytest.mark.parametrize("after_records", [2, PROMPTS])
@pytest.mark.parametrize("change", CHANGES)
def test_a_job_whose_output_is_touched_stops_and_can_be_resumed(job, monkeypatch, change, after_records):
    job.write({"prompt": "a", "max_tokens": 1 + line} for line in range(PROMPTS))
    params, append = SamplingParams(ignore_eos=True), Output.append

    def append_and_touch(output, records):
        new = append(output, records)
        if new and output.records == after_records:
            CHANGES[change](job.output)
        return new

    with monkeypatch.context() as patch:
        patch.setattr(Output, "append", append_and_touch)
        with pytest.raises(BatchError, match="while the job was writing it; run the job again"):
            job.run(params)
    assert job.run(params).num_resumed == (after_records if change == "replaced" else 0)
    assert [record["line"] for record in job.records()] == list(range(1, PROMPTS + 1))
