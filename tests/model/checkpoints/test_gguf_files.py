"""A GGUF file through the front doors, and files that are damaged or cannot be run."""

import gc
import json
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
import tiny
from fixtures import gguf_writing
from typer.testing import CliRunner

from pallasite import LLM, SamplingParams
from pallasite.model.checkpoints.gguf.rearranging import with_input_heads
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.checkpoints.stored import Stored, join_outputs, take_outputs
from pallasite.model.errors import CheckpointError, OptionError
from pallasite.model.formats.gguf_blocks import matrix_from_blocks
from pallasite.model.weights import Name
from pallasite.plan.deployment import Deployment
from pallasite.plan.sources import found
from pallasite.runtime.config.options import EngineOptions

SMALL = {"max_model_len": 64, "max_num_seqs": 2}
PROMPT = tiny.random_prompt(20)
TYPES = gguf.GGMLQuantizationType


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The file, and beside it a folder of the weights that the gguf package decodes from it."""
    path = tmp_path_factory.mktemp("gguf") / "tiny-Q4_0.gguf"
    tiny.write_checkpoint(path.with_name("decoded"), gguf_writing.CONFIG, gguf_writing.write_quantized(path))
    return path


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, **SMALL) as llm:
        yield llm


def digest(model):
    return Blueprint.find(model).snapshot.model_digest


def test_loaded_weights_are_exactly_those_that_the_gguf_package_decodes(model, llm):
    loaded, decoded = llm._engine.model, Blueprint.find(model.with_name("decoded")).source
    for name, cut in loaded.stages[0].cuts.items():
        ours = loaded.plain(name).dequantize(np.float32) if cut.axes.inputs else loaded.plain(name)
        np.testing.assert_array_equal(ours, decoded.read(name, *cut.axes.sizes).values, err_msg=str(name))
    assert loaded.formats.used == ["bfloat16", "float16", "mxfp4", "q4_0", "q4_1", "q5_0", "q8_0"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}], ids=str)
def test_logprobs_are_those_of_the_decoded_weights(model, options):
    plain = SMALL | {"dtype": "float32", "kernels": "xla"}
    [ours], [theirs] = (
        LLM(model, **plain, **options).score(PROMPT),
        LLM(model.with_name("decoded"), **plain).score(PROMPT),
    )
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-4)


def test_template_and_tokens_come_from_the_file(llm):
    ids = llm.get_tokenizer().apply_chat_template([{"role": "user", "content": "é"}], add_generation_prompt=True)
    assert ids == [tiny.BOS, *"[user] é\n[assistant] ".encode()]
    assert llm.get_tokenizer().eos_token_id == tiny.EOS


def test_saved_copy_needs_no_gguf_file_and_keeps_every_format(llm, tmp_path):
    llm.save(tmp_path)
    saved = LLM(tmp_path, **SMALL)
    assert saved.get_tokenizer().encode("é") == llm.get_tokenizer().encode("é")
    for name in (Name("qkv", 1), Name("head", None), Name("mlp_out", 0)):
        ours, theirs = saved._engine.model.plain(name), llm._engine.model.plain(name)
        assert ours.formats == theirs.formats
        np.testing.assert_array_equal(ours.dequantize(np.float32), theirs.dequantize(np.float32))


def test_plan_counts_the_bytes_that_are_loaded(model, llm):
    with found(str(model)) as blueprint:
        assert Deployment(blueprint, None, EngineOptions()).weight_bytes == llm._engine.model.weight_bytes


@pytest.mark.slow
def test_random_weights_take_the_files_formats(model, llm):
    dummy = LLM(model, load_format="dummy", **SMALL)
    assert dummy._engine.model.weight_bytes == llm._engine.model.weight_bytes
    assert np.isfinite(dummy.score(PROMPT)[0]).all()


@pytest.mark.slow
def test_file_drafts_for_its_own_decoded_weights(model):
    params, target = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True), model.with_name("decoded")
    drafting = LLM(target, speculative_config={"model": str(model)}, **SMALL)
    [ours], [theirs] = drafting.generate(PROMPT, params), LLM(target, **SMALL).generate(PROMPT, params)
    assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids


@pytest.mark.slow
def test_commands_take_the_file(model, tmp_path):
    from pallasite.cli import app

    def run(*words):
        result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    (tmp_path / "text.txt").write_text("The quick brown fox. " * 20)
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n')
    assert "q4_0" in run("doctor", model)
    assert "q5_0" in json.loads(run("plan", model, "--hardware", "h100", "--json"))["weight_formats"]
    against = "--against", model.with_name("decoded"), "--kernels", "xla", "--dtype", "float32"
    quality = json.loads(run("eval", model, "--text", tmp_path / "text.txt", "--window-size", 32, *against, "--json"))
    assert quality["mean_kl_divergence"] < 1e-6
    run("batch", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--model", model, "--max-tokens", 2)
    assert json.loads((tmp_path / "out.jsonl.job").read_text())["model_digest"] == digest(model)


def test_second_rounding_is_refused(model):
    with pytest.raises(OptionError, match=r"saved in .*q4_0.*leave quantization out"):
        LLM(model, quantization="int4")


def test_split_file_is_the_same_model_by_any_of_its_names(model, tmp_path):
    gguf_writing.write_quantized(tmp_path / "tiny-Q4_0.gguf", split_max_tensors=8)
    first, second, _ = sorted(tmp_path.glob("*.gguf"))
    assert {digest(name) for name in (first, second, tmp_path, f"{tmp_path}:q4_0")} == {digest(model)}
    second.unlink()
    with pytest.raises(CheckpointError, match=rf"{second.name} cannot be read"):
        Blueprint.find(first)
    with pytest.raises(CheckpointError, match=r"split.count=3; keep all its parts together"):
        Blueprint.find(first.rename(tmp_path / "renamed.gguf"))


def test_other_weights_or_another_template_make_another_job(model, tmp_path):
    gguf_writing.write_quantized(tmp_path / "a.gguf", {"tokenizer.chat_template": "{{ messages }}"})
    gguf_writing.write_quantized(tmp_path / "b.gguf", edit=lambda tensors: tensors["output.weight"][0].fill(1))
    (tmp_path / "sha256-0f").write_bytes(model.read_bytes())
    assert len({digest(model), digest(tmp_path / "a.gguf"), digest(tmp_path / "b.gguf")}) == 3
    assert digest(tmp_path / "sha256-0f") == digest(model)


def test_temporary_folder_goes_with_the_model(model):
    folder = Blueprint.find(model).folder
    gc.collect()
    assert not folder.exists()


@pytest.mark.parametrize(
    ("length", "message"),
    [(0, "no GGUF file"), (20, "cut short"), (900, "cut short"), (-100, r"tensor blk.1.ffn_down.weight .* cut short")],
)
def test_cut_off_file_is_refused(model, tmp_path, length, message):
    (tmp_path / "cut.gguf").write_bytes(model.read_bytes()[:length])
    with pytest.raises(CheckpointError, match=message):
        Blueprint.find(tmp_path / "cut.gguf")


@pytest.mark.parametrize(
    ("after", "skip", "message"),
    [
        (b"GGUF", 4, "claims .* tensors"),
        (b"GGUF", 12, "claims .* metadata entries"),
        (b"GGUF", 20, "claims to reach byte"),
        (b"tokenizer.ggml.tokens", 8, "claims .* items in an array"),
        (b"tokenizer.ggml.tokens", 16, "claims to reach byte"),
        (b"blk.0.attn_q.weight", 4, r"blk.0.attn_q.weight .* ends at byte"),
        (b"blk.0.attn_q.weight", 24, r"blk.0.attn_q.weight .* ends at byte"),
    ],
)
def test_absurd_size_is_refused_before_anything_is_allocated(model, tmp_path, after, skip, message):
    content = bytearray(model.read_bytes())
    struct.pack_into("<Q", content, content.index(after) + len(after) + skip, 2**33)
    (tmp_path / "absurd.gguf").write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=message):
            Blueprint.find(tmp_path / "absurd.gguf")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", "rwkv7"),
        ("general.type", "adapter"),
        ("llama.block_count", 10**6),
        ("llama.attention.key_length", 2**30),
        ("llama.embedding_length", None),
        ("llama.attention.causal", False),
        ("llama.rope.scaling.type", "dynamic"),
        ("tokenizer.ggml.pre", "unheard-of"),
        ("tokenizer.ggml.model", "bert"),
        ("tokenizer.ggml.token_type", [1, 1]),
    ],
    ids=str,
)
def test_metadata_that_cannot_be_honoured_is_named(tmp_path, key, value):
    gguf_writing.write_quantized(tmp_path / "model.gguf", {key: value})
    with pytest.raises(CheckpointError, match=rf"model.gguf (has|lacks) {key}"):
        Blueprint.find(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("blk.0.attn_gate.weight", (np.ones(3, np.float32), TYPES.F32), "holds blk.0.attn_gate.weight, for which"),
        ("blk.0.attn_k.weight", (np.ones((30, 64), np.float32), TYPES.F32), r"attn_k.weight has the shape \(30, 64\)"),
        ("output.weight", (np.ones((258, 64), np.int8), TYPES.I8), "output.weight .* has the type I8"),
    ],
    ids=["unknown", "misshapen", "undecodable"],
)
def test_tensor_that_cannot_be_used_is_named(tmp_path, name, tensor, message):
    gguf_writing.write_quantized(tmp_path / "model.gguf", edit=lambda tensors: tensors.update({name: tensor}))
    with pytest.raises(CheckpointError, match=message):
        LLM(tmp_path / "model.gguf", **SMALL)


def test_type_that_is_held_in_a_wider_format_says_what_that_costs(tmp_path):
    ternary = gguf.quantize(np.ones((4, 256), np.float32), TYPES.TQ1_0), TYPES.TQ1_0
    gguf_writing.write_quantized(tmp_path / "model.gguf", edit=lambda tensors: tensors.update(extra=ternary))
    with pytest.warns(UserWarning, match=r"has TQ1_0 tensors.* \d\.\d times as much as in the file"):
        Blueprint.find(tmp_path / "model.gguf").files.gguf.report()


@pytest.mark.parametrize(("type", "head_size"), [("Q4_K", 128), ("Q6_K", 64), ("Q8_0", 128), ("Q4_0", 16)])
def test_heads_of_quantized_inputs_move_without_rounding(type, head_size):
    block, size = gguf.GGML_QUANT_SIZES[TYPES[type]]
    data = np.random.RandomState(0).randint(0, 60, (3, 512 // block * size), np.uint8)
    matrix, order = matrix_from_blocks(data, type), np.random.RandomState(1).permutation(512 // head_size)
    moved = with_input_heads(Stored("w", "w", (3, 512), matrix.format, lambda: matrix, type), order, head_size).read()
    expected = gguf.dequantize(data, TYPES[type]).reshape(3, -1, head_size)[:, order].reshape(3, -1)
    np.testing.assert_allclose(moved.dequantize(np.float32), expected, rtol=1e-6)


def test_rows_are_reordered_across_parts_of_several_types():
    weights, types = np.random.RandomState(0).randn(3, 4, 32).astype(np.float32), [TYPES.Q4_0, TYPES.F16, TYPES.Q8_0]
    data = [gguf.quantize(part, type).view(np.uint8) for part, type in zip(weights, types, strict=True)]
    fused = join_outputs([matrix_from_blocks(part, type.name) for part, type in zip(data, types, strict=True)])
    order = np.array([0, 2, *range(4, 12), 1, 3])
    np.testing.assert_array_equal(take_outputs(fused, order).dequantize("float32"), fused.dequantize("float32")[order])
