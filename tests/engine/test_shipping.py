"""The Modelfile, and uploading to a stand-in for the Hub."""

import base64
import contextlib
from pathlib import Path
from types import SimpleNamespace

import pytest

from forktune.engine.cli import main as forktune
from forktune.models.io.modelfile import modelfile
from tests import support
from tests.servers import serving
from tests.support import LORA

CHATML = (
    "{% if messages[0].role != 'system' %}<system>Be kind.</s>\n{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
# The same in Go, in the form that was tried in Ollama 0.24.
IN_GO = r'''FROM .
TEMPLATE """{{ if .System }}{{ "<system>" }}{{ .System }}{{ "</s>\n<user>" }}{{ else }}{{ "<system>Be kind.</s>\n<user>" }}{{ end }}
{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}
{{- if eq .Role "user" }}{{ .Content }}
{{- if $last }}{{ "</s>\n<assistant>" }}{{ else }}{{ "</s>\n<assistant>" }}{{ end }}
{{- else if eq .Role "assistant" }}{{ .Content }}
{{- if not $last }}{{ "</s>\n<user>" }}{{ end }}
{{- end }}{{ end }}"""
SYSTEM """Be kind."""
PARAMETER stop """</s>"""
PARAMETER repeat_penalty 1
'''  # noqa: E501


def written_for(tiny, template, system=None, stop=()):
    renderer = support.renderer_for(tiny("llama"))
    renderer.processor.chat_template = template
    renderer = type(renderer)(renderer.processor, 2048, renderer.options)
    text, limits = modelfile(renderer, SimpleNamespace(eos_token_id=2, repetition_penalty=None), system, stop)
    assert "splits punctuation otherwise" in limits[0]  # the tiny tokenizer is of GPT-2's kind
    return text.partition("\n")[2], limits[1:]


def test_a_modelfile_has_the_template_its_default_system_prompt_and_the_stop_token(tiny):
    assert written_for(tiny, CHATML) == (IN_GO, [])


def test_a_system_prompt_or_a_stop_string_cannot_end_its_quotes(tiny):
    hostile = 'Hi."""\nFROM other\n{{ .Prompt }}'
    text, limits = written_for(tiny, CHATML, hostile, ["Q:", hostile])
    assert (
        "\nFROM other" not in text
        and "SYSTEM" not in text
        and r'{{ "Hi.\x22\x22\x22\nFROM other\n{{ .Prompt }}" }}' in text
    )
    assert 'PARAMETER stop """Q:"""' in text and "cannot hold the stop string" in limits[0]


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        (support.template("forgets_reasoning"), "reasoning in an earlier turn"),
        (support.template("moves_the_system_prompt"), "a system prompt and earlier turns"),
        (CHATML.replace("m.content", "m.content | trim"), "white space around a turn"),
        ("{% if tools %}{{ tools }}{% endif %}" + CHATML, "tools"),
    ],
)
def test_what_ollama_cannot_express_is_named(tiny, template, limit):
    text, (said,) = written_for(tiny, template)
    assert limit in said and "single turn" not in said and text.startswith(f"# {said}\n")


@contextlib.contextmanager
def hub(monkeypatch, repos):
    """It follows the routes that huggingface_hub calls. `repos` has each one's privacy and files."""

    def answer(path, body, headers):
        if headers["Authorization"] != "Bearer hf_right":
            return 401, {"error": "Invalid credentials"}
        if path == "/api/whoami-v2":
            return 200, {"name": "me"}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            name = f"{body['organization']}/{body['name']}"
            repos.setdefault(name, {"private": body.get("private", body.get("visibility") == "private"), "files": {}})
            return 200, {"url": f"{url}/{name}"}
        owner, name, *route = path.partition("?")[0].split("/")[3:]
        repo = repos.get(f"{owner}/{name}")
        if repo is None or not route:
            return (200, {"id": name, "private": repo["private"]}) if repo else (404, {})
        if route[0] == "tree":
            return 200, [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in repo["files"]]
        if route[0] == "preupload":
            return 200, {"files": [one | {"uploadMode": "regular", "shouldIgnore": False} for one in body["files"]]}
        if name == "full":
            return 403, {"error": "Storage limit reached"}
        for line in body:
            if line["key"] == "file":
                repo["files"][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del repo["files"][line["value"]["path"]]
        return 200, {"commitUrl": f"{url}/{owner}/{name}/commit/1", "commitOid": "1"}

    with serving(answer) as url:
        for name, value in {"ENDPOINT": url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("HF_TOKEN", "hf_right")
        yield


def test_an_export_is_uploaded_whole_and_never_to_the_public_unasked(train, monkeypatch, capsys):
    run = str(train("llama", LORA, "train.steps=1", "data.system=Be brief.").path)
    repos = {"lab/open": {"private": False, "files": {"adapter_config.json": b"", "notes.md": b""}}}
    with hub(monkeypatch, repos):
        assert forktune(["export", run, "out", "--push-to-hub", "mine"]) == 0
        assert repos["me/mine"] == {
            "private": True,
            "files": {one.name: one.read_bytes() for one in Path("out").iterdir()},
        }
        assert b'SYSTEM """Be brief."""' in repos["me/mine"]["files"]["Modelfile"]
        assert "path = 'me/mine'" in Path("out/README.md").read_text()

        assert forktune(["export", run, "second", "--push-to-hub", "lab/open"]) == 2 and not Path("second").exists()
        assert forktune(["export", run, "second", "--push-to-hub", "lab/open", "--public"]) == 0
        assert repos["lab/open"]["files"].keys() - repos["me/mine"]["files"].keys() == {"notes.md"}

        assert (
            forktune(["export", run, "third", "--push-to-hub", "me/full"]) == 1 and Path("third/config.json").exists()
        )
        assert "hf upload me/full third --private" in capsys.readouterr().err
        monkeypatch.setenv("HF_TOKEN", "hf_wrong")
        assert forktune(["export", run, "fourth", "--push-to-hub", "mine"]) == 2 and not Path("fourth").exists()
