"""One small mixture of experts with a language head, on three ranks and behind a gateway."""

import checkpoints as tiny
import pytest

import harness
import language
import ringattn

TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"


@pytest.fixture(scope="session")
def mixtral_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mixtral")


@pytest.fixture(scope="session")
def mixtral(mixtral_folder):
    model = language.save(language.MODELS["mixtral"], mixtral_folder)
    tiny.save_bpe(mixtral_folder, chat_template=TEMPLATE)
    tiny.save_chat_modules(mixtral_folder)
    decoder = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    tiny.edit(mixtral_folder / "tokenizer.json", decoder=decoder)
    return model


@pytest.fixture(scope="session")
def lm_service(mixtral, mixtral_folder, tmp_path_factory):
    flags = ["--model", mixtral_folder, "--ranks", 3, "--http", "127.0.0.1:0", "--processes", 1]
    with harness.serve(tmp_path_factory.mktemp("language"), *flags) as one:
        yield one


@pytest.fixture(scope="session")
def lm(lm_service):
    with ringattn.Client(lm_service.address) as client:
        yield client
