"""Rules for the `teacher` section."""

from forktune.engine.config.key_checks import KeyMistake, check_prompt_template, check_url
from forktune.engine.config.schema import (
    SERVER_KEY_VARIABLE,
    Config,
    Teacher,
)


def check_teacher(config: Config, teacher: Teacher) -> None:
    check_prompt_template("teacher.prompt", teacher.prompt or "")
    is_distill = config.method == "distill"
    if teacher.server is not None:
        _check_teachers_server(config, teacher, teacher.server)
    if teacher.answers == "given" and not is_distill:
        raise KeyMistake("teacher.answers", "only distill learns on given answers. Remove it.")
    if teacher.weight != 1 and is_distill:
        raise KeyMistake("teacher.weight", "distill has no rewards to weigh the teacher against. Remove it.")
    if config.ppo.drop_tied_groups:
        raise KeyMistake("ppo.drop_tied_groups", "a tied group still learns from its teacher. Remove it.")
    if teacher.quantize and config.train.shard:
        raise KeyMistake("teacher.quantize", "quantised weights cannot be sharded. Remove this or train.shard.")
    for key in ("tools", "environment") if teacher.answers == "given" else ():
        if getattr(config, key):
            raise KeyMistake(key, "with teacher.answers=given, no episode is played. Remove one of them.")


def _check_teachers_server(config: Config, teacher: Teacher, address: str) -> None:
    check_url("teacher.server", address, SERVER_KEY_VARIABLE)
    if teacher.name is None:
        raise KeyMistake("teacher.name", "name the server's model, whose tokenizer and chat template are needed.")
    beyond_the_server = {
        "teacher.answers": teacher.answers == "given",
        "teacher.quantize": teacher.quantize,
        "loss.name": config.method == "distill" and config.loss.name != "reverse_kl",
        "rollout.temperature": config.rollout.temperature != 1,
    }
    for key, is_set in beyond_the_server.items():
        if is_set:
            problem = "a server gives only its own log-prob of each sampled token. Remove this or teacher.server."
            raise KeyMistake(key, problem)
