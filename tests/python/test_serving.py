"""The server through its real clients, and a classifier that is tuned for it from Python."""

import json
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import onnx.numpy_helper
import onnx.parser
import openai
import pytest
import tritonclient.http as triton

import serigraph
from test_tasks import folder  # noqa: F401

ENCODER = """<ir_version: 10, opset_import: ["": 17]>
g (int64[B, S] input_ids, int64[B, S] attention_mask) => (float[B, S, 8] last_hidden_state) {
  x = Gather(words, input_ids)
  last_hidden_state = MatMul(x, mix)
}"""


@contextmanager
def served(*models):
    command = [sys.executable, "-m", "serigraph", "serve", *models, "--port=0", "--api-key=key"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            yield next(line for line in child.stdout if "http://" in line).split("//")[1].strip()
        finally:
            child.terminate()
    assert child.returncode == 0


@pytest.fixture(scope="module")
def encoder(folder, tmp_path_factory):  # noqa: F811
    own, model = tmp_path_factory.mktemp("encoder"), onnx.parser.parse_model(ENCODER)
    for name, rows in [("words", 32), ("mix", 8)]:
        values = np.random.default_rng(rows).standard_normal((rows, 8), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, own / "model.onnx")
    (own / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes())
    return own


@pytest.fixture(scope="module")
def address(folder, encoder, digits):  # noqa: F811
    with served(f"letters={folder}", f"vectors={encoder}", str(digits)) as own:
        yield own


def client(address, key="key"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://{address}/v1", api_key=key, http_client=direct)


def test_openai_embeds_and_chats(address, encoder):
    own, texts = client(address), ["abc", "z"]
    assert [it.id for it in own.models.list()] == ["letters", "vectors", "digits"]
    for form in [{}, {"encoding_format": "float"}]:
        found = [
            it.embedding for it in own.embeddings.create(model="vectors", input=texts, **form).data
        ]
        np.testing.assert_allclose(found, serigraph.Embedder(encoder).embed(texts), atol=1e-6)
    chat = {"model": "letters", "messages": [{"role": "user", "content": "tu"}]}
    choice = own.chat.completions.create(**chat, logprobs=True).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("vwxyz", "stop")
    assert choice.logprobs.content[0].token == "v"
    *parts, last = own.chat.completions.create(
        **chat, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(it.choices[0].delta.content for it in parts) == "vwxyz"
    assert last.usage.prompt_tokens == 2
    assert own.completions.create(model="letters", prompt="a", stop="e").choices[0].text == "bcd"


def test_openai_gets_its_own_errors(address):
    with pytest.raises(openai.AuthenticationError):
        client(address, "other").models.list()
    with pytest.raises(openai.NotFoundError):
        client(address).embeddings.create(model="other", input="a")
    with pytest.raises(openai.BadRequestError) as caught:
        client(address).completions.create(model="letters", prompt="a", presence_penalty=1)
    assert caught.value.param == "presence_penalty"


@pytest.mark.parametrize("is_binary", [True, False])
def test_triton_runs_any_model(address, digits, images, is_binary):
    own, headers = triton.InferenceServerClient(address), {"Authorization": "Bearer key"}
    assert own.is_server_ready() and own.is_model_ready("digits", headers=headers)
    assert own.get_model_metadata("digits", headers=headers)["inputs"][0]["shape"] == [-1, 1, 8, 8]
    given = triton.InferInput("image", images.shape, "FP32").set_data_from_numpy(images, is_binary)
    wanted = [triton.InferRequestedOutput("logits", is_binary)]
    found = own.infer("digits", [given], outputs=wanted, headers=headers).as_numpy("logits")
    np.testing.assert_allclose(found, serigraph.Session(digits).run(images)["logits"], atol=1e-5)


def test_a_table_becomes_a_classifier(encoder, tmp_path):
    table, out, steps = tmp_path / "data.jsonl", tmp_path / "out", []
    rows = [{"text": letter * n, "label": letter} for letter in "az" for n in range(1, 21)]
    table.write_text("\n".join(map(json.dumps, rows)))
    tuned = serigraph.tune(
        encoder, table, out, learning_rate=0.05, on_step=lambda *it: steps.append(it[:2])
    )
    assert (tuned.held_out.accuracy, len(tuned.epochs), steps[-1]) == (1, 3, (9, 9))
    assert [it.f1 for it in serigraph.evaluate(out, table).classes] == [1, 1]
    assert serigraph.Classifier(out).classify(["zz"])[0].label == "z"
    with pytest.raises(ZeroDivisionError):
        serigraph.tune(encoder, table, out, on_step=lambda *_: 1 / 0)
    with pytest.raises(serigraph.InputError, match="no column `kind`"):
        serigraph.tune(encoder, table, out, label_column="kind")
