"""Talk with a run, a checkpoint or any model. Each line is a turn, typed or piped."""

import sys
from typing import Any

from forktune.data.errors import InputError
from forktune.engine.commands import parsing
from forktune.engine.config import schema
from forktune.engine.config.key_checks import KeyMistake, check_function_name
from forktune.engine.config.rules import check_plugins_exist
from forktune.engine.store.opening import explaining_damage, make_ready, open_any, require_episode_code

_READS = (
    "seed", "data.max_pixels", "data.video", "model.name", "model.dtype", "model.quantize", "model.response_template",
    "model.chat_template", "rollout.stop", "rollout.max_turns", "rollout.tool_timeout",
    "rollout.max_observation_chars",
)  # fmt: skip
_NOT_RUN = ("loss", "teacher", "rewards", "eval_rewards", "data", "environment")


def main(arguments: parsing.Arguments = None) -> None:
    parser = parsing.parser("chat", __doc__, takes="model")
    parser.add_argument("--system", metavar="TEXT", help="the system prompt; default: a run's own data.system")
    parser.add_argument(
        "--tool", metavar="FILE.py:NAME", action="append", help="may be repeated; default: a run's own tools"
    )
    parser.add_argument("--max-new-tokens", metavar="N", type=parsing.positive(int), default=512, help="default: 512")
    parser.add_argument("--temperature", type=parsing.positive(float), help="sample; default: the likeliest tokens")
    parsing.add_trust_code(parser)
    given = parser.parse_intermixed_args(arguments)
    saved, config = open_any(given.model, given.overrides, _READS)
    if config.spec.head == "reward":
        raise InputError(f"{given.model} is a reward model, which writes nothing. Use `forktune evaluate`.")
    try:
        for tool in given.tool or ():
            check_function_name("--tool", tool)
    except KeyMistake as mistake:
        raise InputError(f"--tool: {mistake}") from None
    if given.tool is None:
        require_episode_code(saved, (), fix="--tool FILE.py:NAME")
    make_ready(saved, config, given.trust_code, [*_NOT_RUN, *(["tools"] if given.tool else []), *given.overrides])

    # One sequence at a time gains nothing from the shared layout, whose checks would want the media in advance.
    config = config.updated("train", layout="padded", shard=False, sequence_parallel=1).updated(
        "data", map=None, train=None, eval=None
    )
    unused: dict[str, Any] = {
        "environment": None,
        "rewards": [],
        "eval_rewards": [],
        "teacher": None,
        "loss": schema.Loss(),
    }
    config = config.model_copy(update={"tools": given.tool or config.tools} | unused)
    check_plugins_exist(config)
    from forktune.engine.commands.chatting import Chat, talk
    from forktune.engine.commands.model_or_run import ModelOrRun

    with explaining_damage(saved):
        system = config.data.system if given.system is None else given.system
        chat = Chat(ModelOrRun(saved, config, max_length=None), system, given.max_new_tokens, given.temperature)
    talk(chat)


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
