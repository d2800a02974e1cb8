"""What a vLLM script passes and reads: each keyword works, or is listed as needless."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import tiny

from pallasite import LLM, EngineArgs, OptionError, RequestError, SamplingParams, TextPrompt, TokensPrompt, run_batch
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.checkpoints.overrides import Overrides
from pallasite.runtime.config import vllm_keywords
from pallasite.runtime.config.options import EngineOptions
from pallasite.runtime.config.vllm_keywords import read_options
from pallasite.runtime.text.tokenizer import Tokenizer
from pallasite.sampling_params import GuidedDecodingParams
from pallasite.utils import FlexibleArgumentParser

SIZES = {"max_num_batched_tokens": 64, "max_num_seqs": 64}  # those of the shared LLM, so that its programs are reused
GREEDY = SamplingParams(temperature=0, max_tokens=8)
HELLO = [{"role": "user", "content": "Hello"}]


def test_habitual_keywords_become_options_or_are_dropped():
    habits = {"trust_remote_code": True, "enforce_eager": True, "swap_space": 4, "task": "generate", "seed": None}
    spelled = {"dtype": "half", "kv_cache_dtype": "fp8_e4m3", "enable_prefix_caching": None, "max_model_len": -1}
    assert read_options(habits | spelled) == EngineOptions(dtype="float16", kv_cache_dtype="fp8")
    options = read_options({"rope_theta": 5e5, "hf_overrides": '{"max_model_len": 99}'})
    assert (options.hf_overrides, options.max_model_len) == ({"rope_theta": 5e5}, 99)


def test_the_manual_names_every_keyword_that_does_nothing():
    page = (Path(__file__).parents[1] / "docs/vllm.md").read_text("utf-8")
    assert [name for name in (*vllm_keywords.NEEDLESS, *vllm_keywords.ONLY_USUAL) if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"enforce_eagre": True}, "did you mean 'enforce_eager'"),
        ({"max_model_length": 9}, "did you mean 'max_model_len'"),
        ({"cpu_offload_gb": 10}, "does not support cpu_offload_gb"),
        ({"hf_token": "secret"}, "as a string; set HF_TOKEN"),
        ({"hf_overrides": lambda config: config}, "must be a dict"),
    ],
)
def test_a_misspelt_or_unsupported_keyword_is_an_error(keywords, cause):
    with pytest.raises(OptionError, match=cause):
        LLM("never/loaded", **keywords)


def test_sampling_params_take_older_spellings_and_name_the_nearest_to_a_misspelt_one():
    params = SamplingParams(n=2, best_of=2, guided_decoding=GuidedDecodingParams(choice=["a"], backend="outlines"))
    assert dataclasses.replace(params, n=1).structured_outputs.choice == ["a"]
    with pytest.raises(TypeError, match="did you mean 'max_tokens'"):
        SamplingParams(max_token=3)
    with pytest.raises(RequestError, match="best_of"):
        SamplingParams(best_of=4)


def test_engine_args_fill_a_scripts_own_parser():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    args = parser.parse_args(["--model", "a_b", "--max_model_len=9", "--no-enable-prefix-caching", "--enforce-eager"])
    keywords = dataclasses.asdict(EngineArgs.from_cli_args(args))
    assert keywords.pop("model") == vars(args).pop("model") == "a_b"
    expected = EngineOptions(max_model_len=9, enable_prefix_caching=False)
    assert read_options(keywords) == read_options(vars(args)) == expected


def test_overrides_and_another_tokenizer_act_as_edited_files_do_and_are_saved(tiny_folder, llm, tmp_path):
    other = tmp_path / "tokenizer"
    other.mkdir()
    tiny.write_tokenizer(other)
    (other / "chat_template.jinja").write_text("Other: {{ messages[0].content }}")
    edited = shutil.copytree(tiny_folder, tmp_path / "edited")
    tiny.edit_json(edited / "config.json", rope_theta=2.0)
    keywords = {"tokenizer": other, "hf_overrides": {"rope_theta": 2.0}, **SIZES}
    changed = LLM(tiny_folder, override_generation_config={"top_k": 3}, **keywords)
    assert changed._engine.model.config == Blueprint.find(edited).config != llm._engine.model.config
    assert changed.chat(HELLO, GREEDY)[0].prompt == "Other: Hello"
    assert changed.get_default_sampling_params().top_k == 3
    changed.save(tmp_path / "saved")
    assert Blueprint.find(tmp_path / "saved").config == changed._engine.model.config
    assert Tokenizer(tmp_path / "saved").chat_template.startswith("Other")
    job = ["Iron"], tmp_path / "out.jsonl"
    run_batch(*job, changed, GREEDY)
    assert run_batch(*job, tiny_folder, GREEDY, override_generation_config={"top_k": 3}, **keywords).num_resumed == 1
    with pytest.raises(ValueError, match="another model"):
        run_batch(*job, tiny_folder, GREEDY, override_generation_config={"top_k": 3})


def test_an_override_reaches_a_setting_wherever_the_checkpoint_keeps_it(tmp_path):
    stored = {"text_config": {"hidden_size": 8, "rope_parameters": {"rope_theta": 1e4, "rope_type": "default"}}}
    tiny.write_json(tmp_path / "config.json", stored)
    text = Overrides(config={"rope_theta": 9.0, "text_config": {"head_dim": 2}}).read_config(tmp_path)["text_config"]
    assert (text["rope_parameters"]["rope_theta"], text["head_dim"], text["hidden_size"]) == (9.0, 2, 8)


def test_download_dir_is_the_cache_that_is_read(tiny_folder, tmp_path):
    repository, commit = tmp_path / "models--some--model", "a" * 40
    shutil.copytree(tiny_folder, snapshot := repository / "snapshots" / commit)
    for folder, name, content in [("refs", "main", commit), ("trees", f"{commit}.json", '{"files": {}}')]:
        (repository / folder).mkdir()
        (repository / folder / name).write_text(content)
    assert Blueprint.find("some/model", overrides=Overrides(download_dir=str(tmp_path))).folder == snapshot


def test_typed_prompts_and_finished(llm):
    (by_text,) = llm.generate(TextPrompt(prompt="Iron"), GREEDY)
    (by_ids,) = llm.generate(TokensPrompt(prompt_token_ids=by_text.prompt_token_ids), GREEDY)
    assert by_text.outputs == by_ids.outputs and by_text.finished and by_text.outputs[0].finished()
    assert [piece.finished() for piece in llm.stream("Iron", GREEDY)][-2:] == [False, True]


def test_max_tokens_past_the_context_stops_there(llm, tmp_path):
    params = SamplingParams(max_tokens=10**6, ignore_eos=True)
    (output,) = llm.generate("x" * 635, params)[0].outputs
    assert (len(output.token_ids), output.finish_reason) == (4, "length")
    assert sum(len(piece.token_ids) for piece in llm.stream("x" * 635, params)) == 4
    assert run_batch(["x" * 635], tmp_path / "out.jsonl", llm, params).num_generated_tokens == 4
    with pytest.raises(RequestError, match="640 tokens and asks for 1 more"):
        llm.generate("x" * 639, params)


def test_truncate_prompt_tokens_keeps_the_end_of_a_prompt_that_would_not_fit(llm):
    text, params = "a" * 70_000 + "Iron", dataclasses.replace(GREEDY, truncate_prompt_tokens=4)
    (result,) = llm.generate(text, params)
    assert result.outputs == llm.generate({"prompt_token_ids": list(b"Iron")}, GREEDY)[0].outputs
    assert len(llm.chat([{"role": "user", "content": text}], params)[0].prompt_token_ids) == 4
    params.truncate_prompt_tokens = -1
    assert len(llm.generate(text, params)[0].prompt_token_ids) == 640 - 8


def test_the_stop_string_or_token_can_stay_in_the_text(llm):
    forced = {"structured_outputs": GuidedDecodingParams(regex="one two three"), "include_stop_str_in_output": True}
    for stop, text in [({"stop": "e tw"}, "one tw"), ({"stop_token_ids": [ord("w")]}, "one tw")]:
        params = SamplingParams(**forced, **stop)
        assert llm.generate("Iron", params)[0].outputs[0].text == text
        assert "".join(piece.text for piece in llm.stream("Iron", params)) == text


def test_without_detokenizing_there_are_only_ids(llm, tmp_path):
    params = dataclasses.replace(GREEDY, detokenize=False)
    (output,), (plain,) = (llm.generate("Iron", each)[0].outputs for each in (params, GREEDY))
    assert (output.text, output.token_ids) == ("", plain.token_ids) and plain.text
    with pytest.raises(RequestError, match="stop strings need"):
        SamplingParams(detokenize=False, stop="a")
    with pytest.raises(OptionError, match="detokenize"):
        run_batch(["Iron"], tmp_path / "out.jsonl", llm, params)


def test_chat_takes_a_template_and_continues_a_message(llm):
    template = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
    messages = [*HELLO, {"role": "assistant", "content": "Hi, I"}]
    assert llm.chat(messages, GREEDY, chat_template=template)[0].prompt == "[Hello][Hi, I]"
    assert llm.chat(messages, GREEDY, chat_template=template, continue_final_message=True)[0].prompt == "[Hello][Hi, I"
    with pytest.raises(RequestError, match="no chat template named"):  # as a server's caller or a batch line sends it
        llm.chat(messages, GREEDY, chat_template_kwargs={"chat_template": template})


def test_the_tokenizer_has_the_methods_that_scripts_call(tiny_folder):
    tokenizer = Tokenizer(tiny_folder)
    assert tokenizer("ab") == {"input_ids": [tiny.BOS, 97, 98], "attention_mask": [1, 1, 1]}
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token) == (tiny.BOS, tiny.EOS, None)
    assert sorted(tokenizer.all_special_ids) == [tiny.BOS, tiny.EOS]
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    batch = tokenizer(["a", "abcd"], padding=True, truncation=True, max_length=3, return_tensors="np")
    assert batch.input_ids.tolist() == [[tiny.EOS, tiny.BOS, 97], [tiny.BOS, 97, 98]]
    assert batch.attention_mask.tolist() == [[0, 1, 1], [1, 1, 1]]
    assert tokenizer.batch_decode(batch.input_ids, skip_special_tokens=True) == ["a", "ab"]
    assert tokenizer.convert_ids_to_tokens([tiny.BOS, 97]) == [tokenizer.bos_token, "a"]
    assert tokenizer.convert_tokens_to_ids(tokenizer.tokenize("a b")) == list(b"a b") and tokenizer.decode(97) == "a"
    one = tokenizer.apply_chat_template(HELLO, tokenize=False)
    assert tokenizer.apply_chat_template([HELLO, HELLO], tokenize=False) == [one, one]


def test_a_control_token_stays_text_in_a_cell_and_acts_in_the_template(llm, tmp_path):
    end = llm.get_tokenizer().eos_token
    run_batch([{"a": end}], tmp_path / "out.jsonl", llm, GREEDY, template=end + "{a}")
    record = json.loads((tmp_path / "out.jsonl").read_text("utf-8"))
    (expected,) = llm.generate({"prompt_token_ids": [tiny.BOS, tiny.EOS, *end.encode()]}, GREEDY)
    assert (record["num_input_tokens"], record["generated_text"]) == (2 + len(end), expected.outputs[0].text)
