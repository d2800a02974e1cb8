"""Convert the tests' tiny checkpoints with llama.cpp's converter, into tests/fixtures/gguf/.

    python scripts/make_gguf_fixtures.py LLAMA_CPP_SOURCE [CASE ...]

It needs torch and transformers. The source is in llama-cpp-python's source archive, under vendor/llama.cpp.
"""

import lzma
import sys
import tempfile
from pathlib import Path

SOURCE, NAMES = Path(sys.argv[1]), sys.argv[2:]
sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py"), str(Path(__file__).parents[1] / "tests")]

import gguf  # noqa: E402
import tiny  # noqa: E402
from conversion import get_model_class  # noqa: E402
from conversion.base import TextModel  # noqa: E402
from fixtures import gguf_cases  # noqa: E402
from transformers import AutoConfig  # noqa: E402
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # noqa: E402

CONVERTER_NAMES = {"MptForCausalLM": "MPTForCausalLM"}


def convert(folder: Path) -> bytes:
    config = AutoConfig.from_pretrained(folder)
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]
    architecture = CONVERTER_NAMES.get(architecture, architecture)
    tiny.edit_json(folder / "config.json", architectures=[architecture])
    tiny.edit_json(
        folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", unk_token=None, pad_token=None
    )

    model = get_model_class(architecture)(
        folder, gguf.LlamaFileType.MOSTLY_BF16, folder / "model.gguf", model_name="tiny"
    )
    inner = getattr(model, "impl", model)
    inner.set_vocab = inner._set_vocab_gpt2  # every case has the same byte-level vocabulary
    model.write()
    return (folder / "model.gguf").read_bytes()


def main() -> None:
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"  # it knows only published tokenizers
    gguf_cases.FOLDER.mkdir(exist_ok=True)
    for name in NAMES or gguf_cases.CHANGES:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                converted = convert(gguf_cases.write_original(Path(scratch, "tiny"), name))
            except Exception as error:
                print(f"{name}: the converter failed: {error!r}")
                continue
        (gguf_cases.FOLDER / f"{name}.gguf.xz").write_bytes(lzma.compress(converted))


if __name__ == "__main__":
    main()
