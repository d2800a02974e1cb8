"""Writes tests/fixtures/expected_text.json: what transformers makes of continued_chats.py and llama2_tokenizer.py.

Run it with a Python that has transformers and ml_dtypes. It does not import Pallasite.
"""

import json
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from fixtures import chats, continued_chats, llama2_tokenizer


def continued(folder, template_name):
    """None where transformers refuses."""
    tokenizer = AutoTokenizer.from_pretrained(chats.write(folder, continued_chats.TEMPLATES[template_name]))
    prompts = {}
    for name, (messages, field) in continued_chats.cases(template_name).items():
        try:
            prompt = tokenizer.apply_chat_template(messages, tokenize=False, continue_final_message=field)
            prompts[name] = prompt.replace("CONTINUE_FINAL_MESSAGE_TAG ", "")  # left in a message that is written twice
        except ValueError:
            prompts[name] = None
    return prompts


def llama2(folder, name):
    tokenizer = AutoTokenizer.from_pretrained(llama2_tokenizer.write(folder, name))
    ids = [tokenizer.encode(text, add_special_tokens=False) for text in llama2_tokenizer.TEXTS]
    return {"ids": ids, "decoded": [tokenizer.decode(each) for each in ids]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = {f"continued {name}": continued(Path(scratch), name) for name in continued_chats.TEMPLATES}
        found |= {f"llama2 {name}": llama2(Path(scratch, name), name) for name in llama2_tokenizer.SETTINGS}
    lines = [f'"{name}": {json.dumps(value)}' for name, value in found.items()]
    Path(chats.__file__).with_name("expected_text.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
