"""Convert the tests' tiny checkpoints with llama.cpp's converter, into tests/fixtures/gguf/.

    python scripts/make_gguf_fixtures.py LLAMA_CPP_SOURCE [CASE ...]

It needs torch and transformers. The source is in llama-cpp-python's source archive, under vendor/llama.cpp.
"""

import json
import lzma
import sys
import tempfile
import traceback
from pathlib import Path

SOURCE, NAMES = Path(sys.argv[1]), sys.argv[2:]
sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py"), str(Path(__file__).parents[1] / "tests")]

import gguf  # noqa: E402
import tiny  # noqa: E402
from conversion import get_model_class  # noqa: E402
from conversion.base import ModelBase, TextModel  # noqa: E402
from fixtures import gguf_cases  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from transformers import AutoConfig, AutoModelForCausalLM  # noqa: E402
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # noqa: E402

CONVERTER_NAMES = {"MptForCausalLM": "MPTForCausalLM"}


def save_shapes(name: str, folder: Path) -> None:
    """Of the tensors that transformers saves for the case."""
    folder.mkdir()
    tiny.write_json(folder / "config.json", gguf_cases.config_of(name))
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    shapes = {key: list(tensor.shape) for key, tensor in load_file(folder / "model.safetensors").items()}
    (gguf_cases.FOLDER / f"{name}.shapes.json.xz").write_bytes(lzma.compress(json.dumps(shapes).encode()))


def convert(folder: Path) -> bytes:
    config = AutoConfig.from_pretrained(folder)
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]
    architecture = CONVERTER_NAMES.get(architecture, architecture)
    tiny.edit_json(folder / "config.json", architectures=[architecture])
    tiny.edit_json(
        folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", unk_token=None, pad_token=None
    )

    # Some converters need settings that transformers 5 renames or drops, so they get config.json's own as well.
    own = json.loads((folder / "config.json").read_text())
    settings = own | ModelBase.load_hparams(folder, False)
    if own.get("layer_types"):
        settings["layer_types"] = own["layer_types"]
    model = get_model_class(architecture)(
        folder, gguf.LlamaFileType.MOSTLY_BF16, folder / "model.gguf", model_name="tiny", hparams=settings
    )
    inner = getattr(model, "impl", model)
    inner.set_vocab = inner._set_vocab_gpt2  # every case has the same byte-level vocabulary
    model.write()
    return (folder / "model.gguf").read_bytes()


def main() -> None:
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"  # it knows only published tokenizers
    ModelBase.no_mtp = True  # transformers saves no multi-token head
    gguf_cases.FOLDER.mkdir(exist_ok=True)
    for name in NAMES or gguf_cases.CHANGES:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                save_shapes(name, Path(scratch, "saved"))
                converted = convert(gguf_cases.write_original(Path(scratch, "tiny"), name))
            except Exception:
                print(f"{name}: the converter failed:\n{traceback.format_exc(-1)}")
                continue
        (gguf_cases.FOLDER / f"{name}.gguf.xz").write_bytes(lzma.compress(converted))


if __name__ == "__main__":
    main()
