import os
import subprocess
import sys

import pytest

from tests.support.hub import TOKEN, model_hub


@pytest.fixture
def hub(tiny_model):
    with model_hub(tiny_model) as running:
        yield running


@pytest.fixture
def fetch(hub, tmp_path):
    def run(uri, *flags, token=""):
        env = os.environ | {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path),
            "HF_TOKEN": token,
        }
        command = [sys.executable, "-m", "phasewise_cli", "fetch", f"--model={uri}", *flags]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return run


def test_it_prints_the_commit_and_downloads_the_weights_only_once_and_when_asked(hub, fetch):
    assert fetch("hf://acme/gated", token=TOKEN).stdout == f"{hub.commit}\n"
    assert hub.downloads == ["config.json"]
    for _ in range(2):
        assert fetch("hf://acme/gated", "--download", token=TOKEN).returncode == 0
    assert hub.downloads.count("model.safetensors") == 1


@pytest.mark.parametrize(
    ("uri", "flags", "token", "cause"),
    [
        ("hf://acme/typo", [], "", "hf://acme/typo was not found"),
        ("hf://acme/typo", [], TOKEN, "hf://acme/typo was not found"),
        ("hf://acme/gated", [], "", "is gated and needs a token"),
        ("hf://acme/gated", [], "hf_wrong", "refused the token"),
        ("hf://acme/open", ["--model-revision=nope"], "", "has no revision 'nope'"),
        ("hf://acme/a--b", [], "", "not a valid model name"),
    ],
)
def test_a_failure_is_one_line_in_plain_words(fetch, uri, flags, token, cause):
    result = fetch(uri, *flags, token=token)
    assert result.returncode == 1
    assert cause in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert "hf_wrong" not in result.stderr


def test_a_hub_that_is_down_is_named(hub, fetch):
    hub.shutdown()
    hub.server_close()
    assert f"cannot download hf://acme/open from {hub.url}" in fetch("hf://acme/open").stderr
