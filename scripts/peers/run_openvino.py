"""Times OpenVINO GenAI for compare.py. Arguments: THREADS FOLDER MODEL, and the exporter's options for the weights."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from workloads import CHUNK, Engine, Prompts, answer_orders, cost_of_loading

os.environ["CI"] = "true"  # which turns OpenVINO's usage reports off

import openvino
import openvino_genai as genai


class OpenVino(Engine):
    def __init__(self, folder: str, threads: int) -> None:
        batching = genai.SchedulerConfig()
        batching.cache_size = 2  # GB
        batching.max_num_batched_tokens = CHUNK
        batching.enable_prefix_caching = True
        with cost_of_loading() as self.loading:
            self.pipeline = genai.ContinuousBatchingPipeline(
                folder, batching, "CPU", {"INFERENCE_NUM_THREADS": threads}
            )

    def seconds(self, prompts: Prompts, new_tokens: int) -> float:
        tensors = [openvino.Tensor(np.int64([prompt])) for prompt in prompts]
        configs = [genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True) for _ in prompts]
        start = time.perf_counter()
        self.pipeline.generate(tensors, configs)
        return time.perf_counter() - start


if __name__ == "__main__":
    threads, folder, model, *weight_options = sys.argv[1:]
    if not Path(folder, "openvino_model.xml").exists():
        exporter = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino"]
        task = ["--task", "text-generation-with-past"]
        subprocess.run([*exporter, "--model", model, *task, *weight_options, folder], stdout=sys.stderr, check=True)
    answer_orders(OpenVino(folder, int(threads)))
