"""The real llama.cpp and Ollama, as tests/install/llama_cpp.sh leaves them, and tiny models that they can convert."""

import json
import os
import signal
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from ftrun.launching.command import free_port
from support import real, tiny
from support.runs import wait_until

FOLDER = Path(__file__).parents[2] / ".tools/llama.cpp"
OLLAMA = FOLDER.parent / "ollama/bin/ollama"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def installed():
    if not all(path.exists() for path in (FOLDER / "convert_hf_to_gguf.py", FOLDER / "bin/llama-server", OLLAMA)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("llama.cpp is missing: run `make llama-cpp`")
    return FOLDER


@contextmanager
def known_tokenizer():
    """The converter goes by a list of tokenizers, so tiny models are made with a real one."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(real.model_folder())
    with mock.patch.object(tiny, "make_tokenizer", lambda _template: tokenizer):
        yield


@contextmanager
def serving(command, port, ask, env=None):
    """Yields a function that posts to the server, once `ask` gets an answer with it."""

    def post(path, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode())
        with DIRECT.open(request, timeout=300) as answer:
            return json.load(answer)

    def is_up():
        assert process.poll() is None, f"{command[0]} ended"
        with suppress(OSError):
            return ask(post)

    with subprocess.Popen(command, env=env, start_new_session=True) as process:
        try:
            wait_until(is_up)
            yield post
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Ollama runs a model in a child


def server(file, *options):
    port = free_port()
    command = [FOLDER / "bin/llama-server", "--model", file, "--host", "127.0.0.1", "--port", str(port), "--offline"]
    command += ["--threads", "1", "--ctx-size", "512", "--log-disable", *options]
    return serving(command, port, lambda post: post("tokenize", content="a"))


@contextmanager
def ollama(modelfile, home):
    """Yields a function that sends a conversation to the Modelfile's model."""
    port = free_port()
    env = os.environ | {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    env["OLLAMA_MODELS"] = str(home / "models")
    with serving([OLLAMA, "serve"], port, lambda _: DIRECT.open(f"http://127.0.0.1:{port}").read(), env) as post:
        subprocess.run([OLLAMA, "create", "tuned", "--file", modelfile], env=env, check=True)
        options = {"temperature": 0, "num_predict": 24, "num_thread": 1, "num_ctx": 512}
        yield partial(post, "api/chat", model="tuned", stream=False, options=options)


def reply(post, question, tokens=24):
    messages = [{"role": "user", "content": question}]
    (choice,) = post("v1/chat/completions", messages=messages, temperature=0, max_tokens=tokens)["choices"]
    return choice["message"]["content"], choice["finish_reason"]
