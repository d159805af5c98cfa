"""The calls that a run makes to a stock `vllm serve`, and what each kind of failure means."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import openai
import pydantic

from forktune.data.errors import InputError, first_line
from forktune.data.log import log
from forktune.engine import event_loop
from forktune.engine.config.schema import SERVER_KEY_VARIABLE
from forktune.engine.errors import RunFailure
from forktune.engine.openai_client import headers_without_account
from forktune.engine.rollouts import server_watch

_RETRIES = 40  # the client's waits grow to 8 s, so this is over four minutes: enough for a server to start again
_SECONDS_FOR_CONNECTING = 5.0
_SECONDS_FOR_UNLOADING = 10.0
_SECONDS_FOR_RESTORING = 120.0


class UnknownAdapter(RunFailure):
    """The server has been started again since the adapter was loaded."""


class _Logprobs(pydantic.BaseModel):
    token_logprobs: list[pydantic.FiniteFloat]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_either_route(cls, given: Any) -> Any:
        with contextlib.suppress(LookupError, TypeError):
            return {"token_logprobs": [entry["logprob"] for entry in given["content"]]}
        return given


class Choice(pydantic.BaseModel):
    index: int
    finish_reason: str
    token_ids: list[pydantic.NonNegativeInt] | None = None  # an old vLLM has none
    logprobs: _Logprobs | None = None


class Reply(pydantic.BaseModel):
    choices: list[Choice]
    prompt_token_ids: list[int] | None = None  # with media, as the server has expanded them


class VllmServer:
    def __init__(self, address: str, setting: str = "rollout.server") -> None:
        self.title = f"The server at {address}"
        self._setting = setting
        self._way_without = (
            ", or to null without the other settings for a server" if setting == "rollout.server" else ""
        )
        key = os.environ.get(SERVER_KEY_VARIABLE) or "none"  # never the client's default, which is OpenAI's key
        root = address.rstrip("/").removesuffix("/v1")
        self._client = openai.AsyncOpenAI(
            base_url=root,
            api_key=key,
            default_headers=headers_without_account(key),
            max_retries=_RETRIES,
            timeout=openai.Timeout(None, connect=_SECONDS_FOR_CONNECTING),
        )
        self._names_weights = True
        self._watch = server_watch.Watch(self._client)

    async def models(self) -> list[dict[str, Any]]:
        """Return its base models and its adapters."""
        try:
            models = (await self._call("/v1/models"))["data"]
            if any(model["max_model_len"] for model in models):
                return models
        except (openai.APIStatusError, LookupError, TypeError, ValueError):
            pass
        raise InputError(f"{self.title} does not answer as vLLM does. Check {self._setting}.")

    async def base_model(self) -> dict[str, Any]:
        """Its "id" is the name to ask for, and its "root" is what it was loaded from."""
        return next(model for model in await self.models() if not model.get("parent"))

    async def prompt_logprobs(self, request: dict[str, Any]) -> Any:
        """Return those of its one choice, or None."""
        try:
            reply = await self._call("/v1/completions", request)
        except openai.APIStatusError as error:
            raise InputError(
                f"{self.title} refused a request: {first_line(error):.300}. Its --max-model-len must hold a prompt, "
                "its answer and one token more."
            ) from None
        with contextlib.suppress(LookupError, TypeError):
            return reply["choices"][0]["prompt_logprobs"]
        return None

    async def load_adapter(self, name: str, folder: Path) -> None:
        """vLLM answers an unfit adapter with status 500, which is not worth another try once the server is up."""
        await self.models()
        try:
            await self._call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}, tries_again=False)
        except openai.APIStatusError as error:
            if "already been loaded" in str(error):  # by another rank, or by a try whose reply was lost
                return
            raise InputError(
                f"{self.title} did not load the adapter in {folder} ({first_line(error):.300}). Start it with "
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a --max-lora-rank that holds the adapter's, "
                "on a machine that has that folder under the same path."
            ) from None

    def unload_adapter(self, name: str) -> None:
        with self._tidying_up(f"the adapter {name}", _SECONDS_FOR_UNLOADING) as call:
            call("/v1/unload_lora_adapter", {"lora_name": name})

    async def load_weights(self, name: str, folder: Path) -> None:
        """Have it read all its weights anew. No request may be running."""
        await self.models()
        try:
            for path, body in _reloading(name, str(folder)):
                await self._call(path, body, tries_again=False, counts_tokens=False)
        except openai.APIStatusError as error:
            raise InputError(
                f"{self.title} did not load the weights in {folder} ({first_line(error):.300}). Start it with "
                "VLLM_SERVER_DEV_MODE=1, on a model of this shape, and on a machine that has that folder under the "
                "same path."
            ) from None

    def restore_weights(self, name: str, root: str) -> None:
        """Have it read its own model again, unless the weights that it has are no longer those of `name`."""
        with self._tidying_up("this run's weights", _SECONDS_FOR_RESTORING) as call:
            if name in call("/weight_info", None):
                rename, *reload = _reloading("default", root)
                for path, body in (*reload, rename):  # so that a failed reload is not taken for its own model
                    call(path, body)

    async def weights_name(self) -> Any:
        """Only a server in development mode can be sent weights, and only that has a name for them."""
        try:
            return (await self._call("/weight_info"))["weight_version"] if self._names_weights else None
        except (openai.APIStatusError, LookupError, TypeError):
            self._names_weights = False

    @contextlib.contextmanager
    def _tidying_up(self, what: str, seconds: float) -> Iterator[Callable[[str, Any], str]]:
        """This often follows a failure, so its calls neither wait long nor raise."""
        client = self._client.with_options(max_retries=0, timeout=seconds)

        def call(path: str, body: dict[str, Any] | None) -> str:
            request = client.get(path, cast_to=str) if body is None else client.post(path, body=body, cast_to=str)
            return event_loop.start(request).result(seconds)  # a user's async reward may be blocking the event loop

        try:
            yield call
        except openai.NotFoundError:
            return
        except (openai.APIError, TimeoutError) as error:
            log.warning(f"{self.title} may still hold {what} ({first_line(error):.200}).")

    async def complete(
        self,
        model: str,
        ids: list[int],
        settings: dict[str, Any],
        media: Sequence[dict[str, str]] = (),
        cache_salt: str | None = None,
    ) -> Reply:
        """The choices are in order. Only a route that is off by default takes ids together with media."""
        body: dict[str, Any] = {"model": model, "return_token_ids": True}
        if cache_salt is not None:
            body["cache_salt"] = cache_salt
        if media:
            path = "/inference/v1/generate"
            body |= {"token_ids": ids, "content_parts": media, "sampling_params": settings}
        else:
            path = "/v1/completions"
            body |= settings | {"prompt": ids}
        try:
            reply = Reply.model_validate(await self._call(path, body))
        except openai.APIStatusError as error:
            if error.status_code == 404 and model in str(error):
                raise UnknownAdapter(
                    f"{self.title} keeps losing the adapter. Start it with --api-server-count 1."
                ) from None
            advice = (
                " For media, start it with --enable-scale-out and a --limit-mm-per-prompt that holds them."
                if media
                else ""
            )
            raise InputError(f"{self.title} refused a request ({first_line(error):.300}).{advice}") from None
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            raise self._malformed(f"{'.'.join(map(str, problem['loc'])) or 'the reply'}: {problem['msg']}") from None
        choices = reply.choices
        choices.sort(key=lambda choice: choice.index)
        for choice in choices:
            if choice.finish_reason not in ("stop", "length"):
                raise RunFailure(f"{self.title} gave up on a response ({choice.finish_reason:.40}). Check its log.")
            if not choice.token_ids:
                raise InputError(f"{self.title} does not return token ids. Upgrade it to a vLLM with return_token_ids.")
            if choice.logprobs is None or len(choice.logprobs.token_logprobs) != len(choice.token_ids):
                raise self._malformed("not one log-prob for each token")
        if [choice.index for choice in choices] != list(range(settings["n"])):
            raise self._malformed(f"{len(choices)} choice(s) for a request of {settings['n']}")
        return reply

    def _malformed(self, problem: str) -> RunFailure:
        return RunFailure(
            f"{self.title} gave a malformed reply ({problem:.200}). Check its log, and that {self._setting} names vLLM "
            "itself and not a proxy."
        )

    async def _call(
        self, path: str, body: dict[str, Any] | None = None, tries_again: bool = True, counts_tokens: bool = True
    ) -> Any:
        client = self._client if tries_again else self._client.with_options(max_retries=0)
        way_on = f"Start it again, or set {self._setting} to another{self._way_without}."
        try:
            request = client.get(path, cast_to=object) if body is None else client.post(path, body=body, cast_to=object)
            return await self._watch.reply_to(request, counts_tokens)
        except openai.AuthenticationError:
            raise InputError(f"{self.title} did not accept the key. Set ${SERVER_KEY_VARIABLE}.") from None
        except server_watch.Hung:
            seconds = server_watch.SECONDS_WITHOUT_PROGRESS
            raise RunFailure(f"{self.title} has made no progress for {seconds:g} seconds. {way_on}") from None
        except json.JSONDecodeError:
            raise self._malformed("not JSON") from None
        except (openai.APIConnectionError, openai.InternalServerError, openai.RateLimitError) as error:
            if isinstance(error, openai.InternalServerError) and not tries_again:
                raise
            tries = f"still fails after {client.max_retries} more tries" if tries_again else "failed"
            raise RunFailure(f"{self.title} {tries} ({first_line(error):.300}). {way_on}") from None


def _reloading(name: str, source: str) -> list[tuple[str, dict[str, Any]]]:
    """The name is given first, so that a reload which fails halfway leaves no earlier name standing."""
    return [
        ("/update_weight_version", {"new_version": name}),
        ("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": source}}),
        ("/reset_encoder_cache", {}),
    ]
