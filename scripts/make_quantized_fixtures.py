"""Quantize a tiny Llama with other makers' tools, into tests/fixtures/quantized/.

    python scripts/make_quantized_fixtures.py [CASE ...]

It needs torch, transformers, auto-round, compressed-tensors and bitsandbytes, and runs on a CPU.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import tiny
from fixtures import quantized_cases as cases

GROUP = 32
LEFT_ALONE = "model.layers.0.self_attn.k_proj"  # by compressed-tensors' W4A16 case


class Quantized(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, torch.Tensor]
    decoded: dict[str, torch.Tensor]  # by module, as the tool itself decodes it


def linears(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def own_tensors(tensors: dict[str, torch.Tensor], module: str) -> dict[str, torch.Tensor]:
    return {key.removeprefix(f"{module}."): value for key, value in tensors.items() if key.startswith(f"{module}.")}


def by_auto_round(model: Any, folder: Path, layout: str, bits: int, sym: bool, desc_act: bool = False) -> Quantized:
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    shapes = {name: module.weight.shape for name, module in linears(model).items()}
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    rounder = AutoRound(model, tokenizer, bits=bits, group_size=GROUP, sym=sym, iters=0, disable_opt_rtn=True)
    rounder.quantize_and_save(str(folder / "out"), format=layout)
    [path] = (folder / "out").rglob("model*.safetensors")
    config = json.loads(path.with_name("config.json").read_text())["quantization_config"]
    tensors, decoded = {key: value for key, value in load_file(path).items() if "_proj." in key}, {}
    for name, (outputs, inputs) in shapes.items():
        own = own_tensors(tensors, name)
        if layout == "auto_awq":
            decoded[name] = dequantize_gemm(own["qweight"], own["qzeros"], own["scales"].float(), bits, GROUP).T
            continue
        is_shifted = "gptq" in config.get("packing_format", "gptq") and "gptqmodel" not in config.get(
            "packing_format", ""
        )
        layer = (qlinear_torch_zp if is_shifted else qlinear_torch).QuantLinear(bits, GROUP, inputs, outputs, False)
        layer.qweight, layer.qzeros, layer.scales = own["qweight"], own["qzeros"], own["scales"].float()
        decoded[name] = layer(torch.eye(inputs)).T
        if desc_act:  # auto-round never reorders, so each input is given a group, and decoded with that one's scales
            shuffled = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs + outputs))
            tensors[f"{name}.g_idx"] = group_of_input = (shuffled // GROUP).int()
            for group in range(inputs // GROUP):
                everywhere = [group] * (inputs // GROUP)
                layer.qzeros, layer.scales = own["qzeros"][everywhere], own["scales"][everywhere].float()
                decoded[name] = torch.where(group_of_input == group, layer(torch.eye(inputs)).T, decoded[name])
    return Quantized(config | {"desc_act": True} if desc_act else config, tensors, decoded)


def gptq_v2(model: Any, folder: Path) -> Quantized:
    """auto-round's own asymmetric layout is GPTQ's with true zero points, which is what GPTQModel calls version 2."""
    made = by_auto_round(model, folder, "auto_round:gptqmodel", bits=4, sym=False)
    config = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": GROUP, "sym": False}
    return made._replace(config=config)


def by_compressed_tensors(
    model: Any, folder: Path, preset: str, ignore: tuple[str, ...] = (), **changes: Any
) -> Quantized:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)
    format = infer_module_format(torch.nn.Linear, scheme).value
    compressor, tensors, decoded = BaseCompressor.get_value_from_registry(format), {}, {}
    for name, module in linears(model).items():
        if name in ignore:
            continue
        weight = module.weight.data.float()
        height, width = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
        blocks = weight.reshape(len(weight) // height, height, -1, width)
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        if arguments.strategy == "tensor":
            low, high = low.min().reshape(1), high.max().reshape(1)
        state = {"weight": weight}
        if preset.startswith("NVFP4"):
            state["weight_global_scale"] = generate_gparam(low.min().reshape(1), high.max().reshape(1))
        scale, zero = calculate_qparams(low, high, arguments, global_scale=state.get("weight_global_scale"))
        packed = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
        tensors |= {f"{name}.{key}": value for key, value in packed.items()}
        decoded[name] = decompress_in_float32(compressor, packed, scheme)
    group = json.loads(scheme.model_dump_json())
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}
    return Quantized(config | {"ignore": ["lm_head", *ignore], "quantization_status": "compressed"}, tensors, decoded)


def decompress_in_float32(compressor: Any, packed: dict[str, torch.Tensor], scheme: Any) -> torch.Tensor:
    """Its 4-bit floats are decoded to bfloat16 unless told otherwise, which would round them a second time."""
    from compressed_tensors.compressors.nvfp4 import base, helpers

    base.unpack_fp4_from_uint8 = partial(helpers.unpack_fp4_from_uint8, dtype=torch.float32)
    return compressor.decompress(packed, scheme)["weight"].float()


def fp8_by_transformers(model: Any, folder: Path, block: list[int] | None) -> Quantized:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    preset, changes = ("FP8_BLOCK", {"block_structure": block}) if block else ("FP8", {})
    made = by_compressed_tensors(model, folder, preset, **changes).tensors
    tensors = {
        key.replace("_scale", "_scale_inv"): value.squeeze() if not block else value for key, value in made.items()
    }
    decode = partial(Fp8Dequantize(None)._dequantize_one, output_dtype=torch.float32)
    decoded = {name: decode(tensors[f"{name}.weight"], tensors[f"{name}.weight_scale_inv"]) for name in linears(model)}
    return Quantized(
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}, tensors, decoded
    )


def by_bitsandbytes(model: Any, folder: Path, nested: bool) -> Quantized:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit
    from transformers import BitsAndBytesConfig

    tensors, decoded = {}, {}
    for name, module in linears(model).items():
        codes, state = quantize_4bit(module.weight.data.float(), quant_type="nf4", compress_statistics=nested)
        tensors[f"{name}.weight"] = codes
        tensors |= {f"{name}.weight.{key}": value for key, value in state.as_dict(packed=True).items()}
        decoded[name] = dequantize_4bit(codes, state)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested)
    return Quantized(config.to_dict(), tensors, decoded)


CASES = {
    "awq": partial(by_auto_round, layout="auto_awq", bits=4, sym=False),
    "gptq4": partial(by_auto_round, layout="auto_gptq", bits=4, sym=True),
    "gptq3": partial(by_auto_round, layout="auto_gptq", bits=3, sym=True),
    "gptq8": partial(by_auto_round, layout="auto_gptq", bits=8, sym=True),
    "gptq_desc_act": partial(by_auto_round, layout="auto_gptq", bits=4, sym=False, desc_act=True),
    "gptq_v2": gptq_v2,
    "auto_round": partial(by_auto_round, layout="auto_round", bits=4, sym=True),
    "w4a16": partial(by_compressed_tensors, preset="W4A16", ignore=(LEFT_ALONE,), group_size=GROUP),
    "w4a16_asymmetric": partial(by_compressed_tensors, preset="W4A16_ASYM", group_size=GROUP),
    "w8a16": partial(by_compressed_tensors, preset="W8A16", group_size=GROUP, strategy="group"),
    "w8a8": partial(by_compressed_tensors, preset="W8A8"),
    "fp8_row": partial(by_compressed_tensors, preset="FP8_DYNAMIC"),
    "nvfp4": partial(by_compressed_tensors, preset="NVFP4A16"),
    "mxfp4": partial(by_compressed_tensors, preset="MXFP4A16"),
    "fp8_tensor": partial(fp8_by_transformers, block=None),
    "fp8_block": partial(fp8_by_transformers, block=[16, 32]),
    "nf4": partial(by_bitsandbytes, nested=False),
    "nf4_nested": partial(by_bitsandbytes, nested=True),
}


def make(name: str, folder: Path) -> None:
    tiny.write_checkpoint(folder, cases.CONFIG, tiny.llama_tensors(cases.CONFIG))
    made = CASES[name](AutoModelForCausalLM.from_pretrained(folder), folder)
    model, products = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), {}
    for module, weight in made.decoded.items():
        model.get_submodule(module).weight.data = weight.float()
        product = weight.double().numpy() @ cases.direction(weight.shape[1])
        products[f"{module}.weight"] = product.round(6).tolist()
    ids = torch.tensor(cases.PROMPT["prompt_token_ids"])
    logprobs = model(ids[None]).logits[0].log_softmax(-1)[torch.arange(len(ids) - 1), ids[1:]]
    expected = {"quantization_config": made.config, "products": products, "logprobs": logprobs.tolist()}
    tensors = {key: value.contiguous().clone() for key, value in made.tensors.items()}
    save_file(
        tensors, cases.FOLDER / f"{name}.safetensors", {key: json.dumps(value) for key, value in expected.items()}
    )


def main() -> None:
    cases.FOLDER.mkdir(exist_ok=True)
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            try:
                make(name, Path(scratch))
            except Exception as error:
                print(f"{name}: the tool failed: {error!r}")


if __name__ == "__main__":
    main()
