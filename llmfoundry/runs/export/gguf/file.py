"""Checks that a run's model can be written as GGUF, and writes it."""

import re
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, LlamaFileType

from llmfoundry.models.merge import LazyModel
from llmfoundry.runs.export.gguf.architecture import Architecture, read_back, tensors_of
from llmfoundry.runs.export.gguf.modelfile import Modelfile
from llmfoundry.runs.export.gguf.template import PromptFormat
from llmfoundry.runs.export.gguf.vocabulary import Vocabulary
from llmfoundry.runs.export.publish import public_name
from llmfoundry.runs.run import Run
from llmfoundry.tasks.causal_lm import CausalLMTask
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.terminal import counting, log

MODEL_FILE = "model.gguf"

_WRITTEN_HERE = {
    "f32": (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    "f16": (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    "bf16": (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
_QUANTIZER = "llama-quantize"
# If llama.cpp finds one of these in a model's name, it applies that model's rules to the tokens.
_SPECIAL_NAME = re.compile("(phi|modern)-?(3|bert)", re.IGNORECASE)


class GgufWriter:
    def __init__(self, run: Run, quantization: str | None) -> None:
        """Makes every check that needs no weights."""
        config = run.config()
        if not config.task.is_causal:
            raise ConfigError("--format", f"gguf is for text generation, not for {config.task.name}. Use merged.")
        if quantization and quantization not in _WRITTEN_HERE and not shutil.which(_QUANTIZER):
            reason = f"{quantization} needs llama.cpp's {_QUANTIZER} on the PATH."
            raise ConfigError("--quantize", f"{reason} Run: conda install -c conda-forge llama.cpp")
        task = run.tuned_task(config)
        assert isinstance(task, CausalLMTask)
        self._name, self._tokenizer = _SPECIAL_NAME.sub(r"\1_\2", public_name(run)), task.tokenizer
        self._architecture, self._vocabulary = Architecture.of(task.architecture), Vocabulary.of(task.tokenizer)
        self._prompts, self._longest_sequence = PromptFormat(task), run.longest_sequence

    def write(self, model: LazyModel, folder: Path, quantization: str, scratch: Path) -> None:
        """Writes the model and its Modelfile into `folder`."""
        stop_ids = self._prompts.task.generation_settings(model.model)["eos_token_id"]
        if quantization in _WRITTEN_HERE:
            self._convert(model, folder / MODEL_FILE, quantization, stop_ids)
        else:
            self._convert(model, scratch / MODEL_FILE, "f16", stop_ids)
            self._quantize(scratch / MODEL_FILE, folder / MODEL_FILE, quantization)
        stop_tokens = [token for token in self._tokenizer.convert_ids_to_tokens(stop_ids) if token]
        modelfile = Modelfile(self._prompts).text(MODEL_FILE, stop_tokens, self._longest_sequence)
        (folder / "Modelfile").write_text(modelfile, encoding="utf-8")

    def read_back(self, folder: Path, like: LazyModel) -> LazyModel:
        return read_back(folder / MODEL_FILE, self._architecture, like)

    def _convert(self, model: LazyModel, file: Path, quantization: str, stop_ids: list[int]) -> None:
        wanted, file_type = _WRITTEN_HERE[quantization]
        tensors = tensors_of(model, self._architecture)
        writer = gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[self._architecture.kind])
        writer.add_name(self._name)
        writer.add_file_type(file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self._architecture.add_to(writer)
        self._vocabulary.add_to(writer, self._architecture.config.vocab_size, self._prompts, stop_ids)
        self._prompts.add_to(writer)
        for tensor in tensors:
            kind = tensor.stored_type(wanted)
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.stored_bytes(kind), kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            with counting("Converting", "tensors", len(tensors)) as advance:
                for tensor in tensors:
                    writer.write_tensor_data(tensor.stored_as(tensor.stored_type(wanted)))
                    advance(1)
        finally:
            writer.close()

    def _quantize(self, source: Path, target: Path, quantization: str) -> None:
        log.info(f"Quantizing with {_QUANTIZER}.")
        command = [_QUANTIZER, str(source), str(target), quantization]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise ConfigError("--quantize", f"{_QUANTIZER} has failed: {' '.join(done.stderr.splitlines()[-3:])}")
