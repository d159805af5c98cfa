"""Rules that span several keys, and the defaults that depend on the method."""

import importlib.util
from pathlib import Path
from typing import Any

import pydantic

from forktune.data.errors import InputError
from forktune.engine.config.idle_keys import idle_keys
from forktune.engine.config.key_checks import KeyMistake, check_function_name, check_prompt_template, check_url
from forktune.engine.config.method_specs import METHODS, methods_that_read, unread_keys
from forktune.engine.config.plugins import FunctionName
from forktune.engine.config.reward_rules import check_rewards
from forktune.engine.config.schema import (
    EPISODE_LIMITS,
    NUMBERED_ROWS,
    SERVER_KEY_VARIABLE,
    Config,
    Data,
    Lora,
    Model,
    Rollout,
    SampleConfig,
    Teacher,
    Templates,
    Train,
)
from forktune.engine.config.teacher_rules import check_teacher
from forktune.loss_keywords import KEYWORDS

# Arguments of `apply_chat_template` itself, which would change more than a variable of the template.
_OUR_TEMPLATE_ARGUMENTS = (
    "messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message",
    "tokenize", "padding", "truncation", "max_length", "return_dict", "return_tensors", "sanitize_control_tokens",
)  # fmt: skip


def with_defaults(config: Config, name: str) -> Config:
    """Fill in the defaults that depend on other keys. `name` is the config's own."""
    spec, given_rollout, given_ppo = config.spec, config.rollout.model_fields_set, config.ppo.model_fields_set
    config = config.model_copy(update={"output_dir": config.output_dir or f"runs/{name}"})
    if spec.loss is not None and config.loss.name is None:
        config = config.updated("loss", name=spec.loss)
    for key, value in spec.defaults.items():
        section, field = key.split(".")
        if field not in getattr(config, section).model_fields_set:
            config = config.updated(section, **{field: value})
    if config.loss.name == "orpo" and "sft_weight" not in config.loss.model_fields_set:
        config = config.updated("loss", sft_weight=1.0)  # the odds ratio is only half of ORPO's loss
    if "pairs" not in config.data.model_fields_set and any(reward.type == "column" for reward in config.rewards):
        config = config.updated("data", pairs="extremes")
    if config.method == "distill" and config.teacher is None:
        config = config.model_copy(update={"teacher": Teacher()})
    if config.teacher is not None and config.ppo.drop_tied_groups and "drop_tied_groups" not in given_ppo:
        config = config.updated("ppo", drop_tied_groups=False)  # they still learn from the teacher
    if config.rollout.refill and "refill" not in given_rollout and not config.ppo.drop_tied_groups:
        config = config.updated("rollout", refill=0)
    if config.environment is not None and config.data.train is None:
        config = config.updated("data", train=NUMBERED_ROWS)
    if config.train.learning_rate == "auto":
        model = config.model
        trains_full_weights = model.lora is None and (model.train_language_model or model.train_encoder)
        rate = spec.learning_rates.full if trains_full_weights else spec.learning_rates.lora
        config = config.updated("train", learning_rate=rate)
    return config


def check_rules(config: Config) -> None:
    _check_no_key_is_ignored(config)
    _check_model(config.model, config.train)
    _check_what_trains(config)
    if config.train.optimizer == "adamw_8bit" and config.train.shard:
        raise KeyMistake("train.optimizer", "adamw_8bit cannot be sharded. Use adamw, or remove train.shard.")
    if config.train.offload_activations and not config.train.gradient_checkpointing:
        raise KeyMistake("train.offload_activations", "it needs train.gradient_checkpointing=true. Add that.")
    if config.train.sequence_parallel > 1 and config.train.layout == "padded":
        raise KeyMistake("train.sequence_parallel", "only a packed row can be shared. Remove this or train.layout.")
    _check_data(config.data, config.method)
    token_limit = config.rollout.max_new_tokens if config.spec.samples_responses else None
    check_rewards("rewards", config.rewards, config.spec.has_margins, token_limit)
    if config.corruption.crop_range != sorted(config.corruption.crop_range):
        raise KeyMistake("corruption.crop_range", "write the smaller fraction first.")
    if config.rollout.server is not None:
        _check_server(config, config.rollout.server)
    check_rewards("eval_rewards", config.eval_rewards, False, config.eval_answer_tokens)
    _check_comparisons(config)
    if config.teacher is not None:
        check_teacher(config, config.teacher)
    for key, name in _episode_code(config).items():
        check_function_name(key, name)
    if config.train.patience and not config.train.keep_best:
        raise KeyMistake("train.patience", "this needs a metric to watch. Set train.keep_best, such as to eval/loss.")
    if config.loss.name is not None:
        _check_loss(config, config.loss.name)
    for key, problem in idle_keys(config).items():
        raise KeyMistake(key, problem)


def check_for_sampling(config: SampleConfig) -> None:
    _check_model(config.model, config.train)
    checked_server(config.rollout)
    _check_data(config.data, "grpo")  # any online method reads its rows as `sample` does
    check_rewards("rewards", config.rewards, False, config.rollout.max_new_tokens)
    for key, name in _episode_code(config).items():
        check_function_name(key, name)


def check_complete(
    config: Config,
    has_data: bool = False,
    has_eval: bool = False,
    more_rewards: int = 0,
    has_tools: bool = False,
    has_environment: bool = False,
) -> None:
    """Check what a Python caller may supply in place of the config, and so cannot be checked on loading it."""
    if config.data.train is None and not has_data:
        raise InputError("data.train is missing. Set it to a file, a folder, a hub id or demo:<name>.")
    on_held_out_rows = {
        "train.eval_every": config.train.eval_every,
        "train.keep_best": config.train.keep_best,
        "eval_rewards": config.eval_rewards,
        **_data_settings(config.data, "group_by"),
    }
    for key, value in on_held_out_rows.items():
        if value and config.data.eval is None and not has_eval:
            raise InputError(f"{key}: there is no held-out data. Set data.eval, for example to 0.05.")
    rewards = len(config.rewards) + more_rewards
    _check_episodes(config, has_tools or has_environment)
    if config.spec.needs_rewards and not (rewards or config.environment or has_environment):
        raise InputError(f"rewards: method {config.method} needs at least one, such as [{{type: length}}].")
    if more_rewards and "rewards" not in config.spec.reads:
        readers = ", ".join(methods_that_read("rewards"))
        raise InputError(f"rewards: method {config.method} would ignore them; they are for {readers}.")
    if config.spec.has_margins:
        weights = len(config.loss.keywords["weights"])
        if weights != rewards + 1:
            raise InputError(
                f"loss.weights has {weights} value(s), but with {rewards} reward(s) it needs {rewards + 1}: "
                "the first for the data's preference, then one for each reward."
            )
    if config.rollout.server is not None:
        check_installed("rollout.server", "openai", "server")
    if config.teacher is not None and config.teacher.server is not None:
        check_installed("teacher.server", "openai", "server")
    if config.train.optimizer == "adamw_8bit":
        check_installed("train.optimizer: adamw_8bit", "bitsandbytes", "quantize")
    check_plugins_exist(config)


def _check_episodes(config: Config, has_them_from_python: bool) -> None:
    if has_them_from_python and not config.spec.samples_responses:
        readers = ", ".join(methods_that_read("tools"))
        raise InputError(f"Method {config.method} would ignore tools and an environment; they are for {readers}.")
    if has_them_from_python or _episode_code(config):
        return
    for name in EPISODE_LIMITS:
        if config.is_changed(f"rollout.{name}"):
            raise InputError(f"rollout.{name}: this is for episodes. Set tools or environment, or remove it.")
    reads_calls = any(reward.type == "tool_call" for reward in config.all_rewards.values())
    if config.model.response_template is not None and not reads_calls:
        raise InputError("model.response_template: this reads tool calls, and the run has no tools. Remove it.")


def _episode_code(config: Config | SampleConfig) -> dict[str, str]:
    names = {f"tools.{number}": name for number, name in enumerate(config.tools)}
    return names | ({"environment": config.environment} if config.environment else {})


def check_plugins_exist(config: Config | SampleConfig) -> None:
    """Check that the rewards' extras are installed, and that each Python file which the config names is there."""
    for reward in config.all_rewards.values():
        if reward.extra is not None:
            check_installed(f"The {reward.type} reward", *reward.extra)
    for path in plugin_files(config).values():
        if not path.is_file():
            raise InputError(f"{path} was not found in {Path.cwd()}. Paths in a config are relative to that folder.")


def check_installed(needed_by: str, module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(f'{needed_by} needs {module}. In the clone of Forktune, run: pip install ".[{extra}]"')


def check_trainable(config: Config) -> None:
    """Refuse what only training gets wrong. The other commands still open a run with such settings."""
    kl = config.kl
    responses = config.train.batch_size * config.rollout.samples_per_prompt
    is_adaptive = config.spec.samples_responses and kl.target is not None and kl.coef > 0
    if is_adaptive and kl.horizon <= responses / 5:
        raise InputError(
            f"kl.horizon is {kl.horizon}, so a step's {responses} responses could take the KL coefficient to 0 or "
            f"below. It counts responses, not steps. Raise it to well over {responses}, or set kl.target=null."
        )


def plugin_files(config: Config | SampleConfig) -> dict[str, Path]:
    """Return the user's Python files that the config names, by the key that names each."""
    return {key: function.path for key, function in named_functions(config).items()}


def named_functions(config: Config | SampleConfig) -> dict[str, FunctionName]:
    texts = {"loss.name": config.loss.name or ""} if isinstance(config, Config) else {}
    texts |= _data_settings(config.data, "map") | _episode_code(config)
    for key, reward in config.all_rewards.items():
        if reward.type == "python":
            texts[f"{key}.function"] = reward.function
    functions = {key: FunctionName.parse(text) for key, text in texts.items()}
    return {key: function for key, function in functions.items() if function.file}


def _data_settings(data: Data, name: str) -> dict[str, Any]:
    """Return the values that `data` and its sources have for a setting, by their dotted keys."""
    sections = {"data": data} | data.sources("train") | data.sources("eval")
    values = {f"{key}.{name}": getattr(section, name, None) for key, section in sections.items()}
    return {key: value for key, value in values.items() if value is not None}


def _check_no_key_is_ignored(config: Config) -> None:
    given = config.model_dump(exclude_unset=True)
    for key in unread_keys(config.method):
        value: Any = given
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value not in (None, {}, []):
            readers = ", ".join(methods_that_read(key))
            raise KeyMistake(key, f"method {config.method} would ignore this; it is for {readers}. Remove it.")


def _check_model(model: Model, train: Train) -> None:
    for key in model.chat_template_kwargs:
        if key in _OUR_TEMPLATE_ARGUMENTS:
            raise KeyMistake(f"model.chat_template_kwargs.{key}", "Forktune sets this itself. Remove it.")
    if model.quantize and train.shard:
        raise KeyMistake("train.shard", "quantised weights cannot be sharded. Remove this or model.quantize.")


def _check_what_trains(config: Config) -> None:
    model = config.model
    if model.quantize and model.lora is None:
        raise KeyMistake("model.quantize", "quantised weights cannot be trained. Add model.lora: {}.")
    trains_media_weights = model.train_encoder or model.train_projector
    if model.lora is not None:
        _check_lora(model, model.lora)
    elif not (model.train_language_model or trains_media_weights or config.spec.head == "reward"):
        raise KeyMistake("model.train_language_model", "nothing is left to train. Set model.train_projector=true.")


def _check_lora(model: Model, lora: Lora) -> None:
    adapts_only_encoder = lora.encoder and not (lora.experts or lora.tokens) and lora.target_modules == "all-linear"
    if not model.train_language_model and not adapts_only_encoder:
        raise KeyMistake("model.lora", "this trains the language model, but model.train_language_model is false.")
    if lora.encoder and model.train_encoder:
        raise KeyMistake("model.lora.encoder", "model.train_encoder trains the whole tower already. Remove one.")
    if lora.experts and lora.dropout:
        raise KeyMistake("model.lora.dropout", "peft has no dropout for experts. Remove this or model.lora.experts.")
    if lora.use_dora and model.quantize == "8bit":
        raise KeyMistake("model.lora.use_dora", "DoRA cannot read 8-bit weights. Use model.quantize=4bit.")
    if lora.experts and lora.use_dora:
        raise KeyMistake("model.lora.use_dora", "peft has no DoRA for experts. Remove this or model.lora.experts.")


def _check_comparisons(config: Config) -> None:
    spec = config.spec
    if spec.rows == "labelled" and config.train.batch_size < 2:
        raise KeyMistake("train.batch_size", "kto takes its baseline from a batch's other rows, so it needs 2 or more.")
    for key, reward in config.all_rewards.items():
        if reward.type == "column" and config.data.pairs == "all":
            raise KeyMistake(key, "a column reward has scores for only two answers, so it needs data.pairs=extremes.")
    if spec.compares_samples and config.rollout.samples_per_prompt < 2:
        problem = f"{config.method} compares a prompt's samples, so it needs 2 or more."
        raise KeyMistake("rollout.samples_per_prompt", problem)


def _check_server(config: Config, address: str) -> None:
    check_url("rollout.server", address, SERVER_KEY_VARIABLE)
    if config.rollout.compile:
        raise KeyMistake("rollout.compile", "this is for the built-in sampler. Remove it or rollout.server.")
    model = config.model
    if model.lora is None:
        return
    beyond_an_adapter = {
        "model.train_projector": model.train_projector,
        "model.train_encoder": model.train_encoder,
        "model.lora.encoder": model.lora.encoder,
        "model.lora.experts": model.lora.experts,
        "model.lora.use_dora": model.lora.use_dora,
        "model.lora.tokens": model.lora.tokens,
    }
    for key, value in beyond_an_adapter.items():
        if value:
            raise KeyMistake(key, "a server cannot take this in an adapter. Remove it, model.lora or rollout.server.")


def checked_server(rollout: Rollout) -> Rollout:
    """For a command that trains nothing."""
    if rollout.server is not None:
        check_url("rollout.server", rollout.server, SERVER_KEY_VARIABLE)
        check_installed("rollout.server", "openai", "server")
    return rollout


def _check_data(data: Data, method: str) -> None:
    for key, text in _data_settings(data, "map").items():
        check_function_name(key, text)
    for key, text in _data_settings(data, "prompt").items():
        check_prompt_template(key, text)
    for key, source in (data.sources("train") | data.sources("eval")).items():
        if isinstance(source, Templates):
            _check_templates(method, key, source)
            continue
        if source.repeat > 1 and key.startswith("data.eval"):
            raise KeyMistake(f"{key}.repeat", "held-out rows are scored once. Remove it.")
        settings = [f"columns.{role}" for role, column in (source.columns or {}).items() if column]
        for setting in settings + (["prefer_by"] if source.prefer_by else []):
            if f"data.{setting}" in unread_keys(method):
                raise KeyMistake(f"{key}.{setting}", f"method {method} would ignore this. Remove it.")


def _check_templates(method: str, key: str, source: Templates) -> None:
    if not METHODS[method].samples_responses:
        online = ", ".join(methods_that_read("rollout"))
        raise KeyMistake(key, f"templates give prompts without answers, so they are for {online}, not {method}.")
    if any("{class}" not in template for template in source.templates):
        raise KeyMistake(f"{key}.templates", "each template must contain {class}.")


def _check_loss(config: Config, name: str) -> None:
    """The rest is checked against the function's own signature, by `bind_loss`."""
    keywords = config.loss.keywords
    if ":" in name or name.endswith(".py"):
        check_function_name("loss.name", name)
    if config.spec.has_margins:
        if "weights" not in keywords:
            problem = "modpo needs this: a weight for the data's preference, then one for each reward."
            raise KeyMistake("loss.weights", problem)
        check_keyword("weights", keywords["weights"])


def check_keyword(name: str, value: Any) -> None:
    keyword = KEYWORDS[name]
    mistake = KeyMistake(f"loss.{name}", f"expected {keyword.expected}, but found {value!r:.60}.")
    try:
        pydantic.TypeAdapter(keyword.type, config={"strict": True, "allow_inf_nan": False}).validate_python(value)
    except pydantic.ValidationError:
        raise mistake from None
    if not keyword.is_allowed(value):
        raise mistake
