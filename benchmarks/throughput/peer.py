"""TRL's side of a trial. As on Forktune's, one clock covers the steps, and another the rest after the weights load."""

import json
import math
import re
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from benchmarks.throughput import episodes, workloads
from benchmarks.throughput.rankings import as_pairs
from benchmarks.throughput.workloads import Workload
from forktune.data.call_formats import CALL_FORMATS, response_template
from forktune.data.rendering.template import with_tools

_CUDA = torch.cuda.is_available()


def time_trl(workload: Workload, name: str, rows: Path, folder: Path, options: dict[str, Any]) -> dict[str, Any]:
    """`options` go to TRL's config, over the settings here."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # as Forktune does: it plans anew for each shape
    vision = workload.model == "vision"
    model = (transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM).from_pretrained(
        name, dtype=workload.dtype, device_map="cuda" if _CUDA else None
    )
    settings = {"do_image_splitting": False} if "SmolVLM" in name else {}
    processor = transformers.AutoProcessor.from_pretrained(name, **settings)
    decoder = set(model.get_decoder().modules())
    targets = [path for path, layer in model.named_modules() if isinstance(layer, torch.nn.Linear) and layer in decoder]
    lora = peft.LoraConfig(
        r=workloads.LORA["r"],
        lora_alpha=workloads.LORA["alpha"],
        target_modules=targets,
        task_type=None if vision else "CAUSAL_LM",
    )
    model = peft.get_peft_model(model, lora)
    records = [json.loads(line) for line in rows.read_text(encoding="utf-8").splitlines()]
    reward = workloads.Reward()
    started = time.perf_counter()
    clock = _StepClock()
    if workload.method == "ppo":
        _ppo(workload, model, processor, records, reward, options, clock)
    else:
        trainer = _trainer(workload, model, processor, records, reward, folder, options)
        trainer.add_callback(clock)
        trainer.train()
    times = {"seconds": clock.ended - clock.begun, "setup_seconds": clock.begun - started}
    return times | {"sampled_tokens": reward.sampled_tokens, "trl": trl.__version__}


class _StepClock(transformers.TrainerCallback):
    def on_train_begin(self, *arguments: Any, **named: Any) -> None:
        self.begun = time.perf_counter()

    def on_step_end(self, *arguments: Any, **named: Any) -> None:
        if _CUDA:
            torch.cuda.synchronize()
        self.ended = time.perf_counter()


def _default_micro_batch(workload: Workload, update_rows: int) -> int:
    """Return the rows of one of TRL's passes, for an update of `update_rows`."""
    if _CUDA:
        return update_rows
    # On a CPU, larger micro-batches of pairs are slower, and need several times the memory.
    return workload.trl_micro_batch or (1 if workload.method == "dpo" else update_rows)


def _trainer(
    workload: Workload,
    model: Any,
    processor: Any,
    records: list[Any],
    reward: Any,
    folder: Path,
    options: dict[str, Any],
) -> Any:
    step_rows = workload.batch_size * workload.samples
    if workload.ranked:  # the same pairs, in as many steps
        records = as_pairs(records)
        step_rows = math.ceil(len(records) * workload.batch_size / workload.rows)
    micro_batch = options.get("per_device_train_batch_size", _default_micro_batch(workload, step_rows))
    micro_batch = min(micro_batch, step_rows)  # the first run has few rows, and TRL drops a batch that is not full
    settings = {
        "output_dir": str(folder / "trl"),
        "gradient_accumulation_steps": math.ceil(step_rows / micro_batch),
        "num_train_epochs": 1,
        "learning_rate": workloads.LEARNING_RATE,
        "gradient_checkpointing": False,
        "bf16": workload.dtype == "bfloat16",
        "use_cpu": not _CUDA,
        "save_strategy": "no",
        "report_to": "none",
    } | options
    settings["per_device_train_batch_size"] = micro_batch
    dataset = datasets.Dataset.from_list(records)
    if workload.model == "vision":
        dataset = dataset.cast_column("images", datasets.List(datasets.Image()))
    if workload.method == "dpo":
        return trl.DPOTrainer(
            model, args=trl.DPOConfig(max_length=None, **settings), train_dataset=dataset, processing_class=processor
        )
    dataset = dataset.remove_columns(["chosen", "rejected"])
    rollout: dict[str, Any] = {"max_completion_length": workload.new_tokens}
    if workload.full_length:
        rollout["generation_kwargs"] = {"min_new_tokens": workload.new_tokens}
    if workload.method == "distill":
        return trl.DistillationTrainer(
            model,
            transformers.AutoModelForCausalLM.from_pretrained(str(workload.teacher), dtype=workload.dtype),
            args=trl.DistillationConfig(**rollout, **settings),
            train_dataset=dataset,
            processing_class=processor,
        )
    rollout["num_generations"] = workload.samples
    rollout |= {"epsilon_high": 0.28} if workload.method == "dapo" else {"beta": workloads.GRPO_KL}
    tools = None
    if workload.turns > 1:
        tools = [episodes.search]
        rollout["max_completion_length"] = workload.turns * episodes.TURN_TOKENS  # its limit is the whole episode's
        processor.chat_template = with_tools(processor.chat_template)
        processor.response_template = response_template(CALL_FORMATS["Hermes and Qwen"])
        processor.response_template["fields"]["content"]["close_pattern"] = re.escape(processor.eos_token)
        processor.response_template["defaults"] = {"role": "assistant"}
        episodes.Script(workload, processor).put_into(model)
    return trl.GRPOTrainer(
        model,
        reward_funcs=reward,
        tools=tools,
        args=trl.GRPOConfig(**rollout, **settings),
        train_dataset=dataset,
        processing_class=processor,
    )


def _ppo(
    workload: Workload,
    model: Any,
    tokenizer: Any,
    records: list[Any],
    reward: Any,
    options: dict[str, Any],
    clock: _StepClock,
) -> None:
    """TRL 0.11's API, the last that takes any reward."""
    # What TRL calls a mini-batch is one pass. Its update is that many rows times the accumulation steps.
    update_rows = workload.minibatch_size
    micro_batch = options.get("mini_batch_size", _default_micro_batch(workload, update_rows))
    settings = {
        "batch_size": workload.batch_size,
        "mini_batch_size": micro_batch,
        "gradient_accumulation_steps": math.ceil(update_rows / micro_batch),
    } | options
    config = trl.PPOConfig(ppo_epochs=workloads.PPO_EPOCHS, learning_rate=workloads.LEARNING_RATE, **settings)
    policy = trl.AutoModelForCausalLMWithValueHead.from_pretrained(model)
    trainer = trl.PPOTrainer(config, policy, None, tokenizer)
    sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "max_new_tokens": workload.new_tokens}
    clock.on_train_begin()
    for start in range(0, len(records), workload.batch_size):
        chats = [record["prompt"] for record in records[start : start + workload.batch_size]]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
        queries = [torch.tensor(ids, device=trainer.current_device) for ids in prompts]
        responses = trainer.generate(queries, batch_size=len(queries), return_prompt=False, **sampling)
        scores = reward([ids.tolist() for ids in responses])
        trainer.step(queries, responses, list(torch.tensor(scores)))
        clock.on_step_end()
