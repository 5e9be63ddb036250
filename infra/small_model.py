"""Serves a small real model on llama.cpp, for the tests of judges and gates: `python -m infra.small_model` fetches it.

Its makers publish it as safetensors, so it is put into llama.cpp's format here.
"""

import json
import os
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

from infra.native import free_port
from infra.tools import CACHE, from_conda_forge

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _fetched(file: str) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    return Path(hf_hub_download(NAME, file))


def _tensors() -> Iterator[tuple[str, Any]]:
    """A safetensors file is a length, a header in JSON, and the values. These are bfloat16, which NumPy lacks."""
    data = memoryview(_fetched("model.safetensors").read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    for name, place in json.loads(bytes(data[8:start])).items():
        if name != "__metadata__":
            halves = np.frombuffer(data[start:][slice(*place["data_offsets"])], "<u2")
            yield name, (halves.astype("<u4") << 16).view("<f4").reshape(place["shape"])


def _write_the_vocabulary(writer: Any, config: dict[str, Any]) -> None:
    tokenizer = json.loads(_fetched("tokenizer.json").read_text())
    tokens, special = (
        sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get),
        tokenizer["added_tokens"],
    )
    controls = {token["content"] for token in special}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in controls else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges(
        [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads(_fetched("tokenizer_config.json").read_text())["chat_template"])


def _convert(path: Path) -> None:
    config, writer = json.loads(_fetched("config.json").read_text()), gguf.GGUFWriter(path, "llama")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(float(config["rope_theta"]))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _write_the_vocabulary(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, values in _tensors():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring values, and not the two halves
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        kind = gguf.GGMLQuantizationType.Q8_0 if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(
            names.get_name(name, try_suffixes=(".weight",)), gguf.quants.quantize(values, kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def fetch() -> tuple[str, Path]:
    """The server's program, and the model's file."""
    server, model = from_conda_forge("llama-server", "llama.cpp"), CACHE / "small-model.gguf"
    if not model.exists():
        _convert(draft := model.with_suffix(f".{os.getpid()}"))
        draft.rename(model)
    return server, model


@contextmanager
def serving() -> Iterator[str]:
    """Gives the base URL of its OpenAI-compatible API."""
    (server, model), port = fetch(), free_port()
    command = [
        server,
        "-m",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "-c",
        "8192",
        "-np",
        "4",
        "-t",
        "1",
        "--offline",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 120
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
                    break
                time.sleep(0.2)
            else:
                raise RuntimeError("llama.cpp's server did not start")
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


if __name__ == "__main__":
    fetch()
