"""A GGUF file, or the files of a split model, as a checkpoint."""

from pathlib import Path
from typing import Any

from torch import Tensor

from lockstep.kernels.formats.quantized import Quantized
from lockstep.models.checkpoint.gguf.configs import read_config
from lockstep.models.checkpoint.gguf.generation import read_generation_config
from lockstep.models.checkpoint.gguf.header import read_headers
from lockstep.models.checkpoint.gguf.tensors import list_views
from lockstep.models.checkpoint.source import Checkpoint
from lockstep.models.families import read_architecture
from lockstep.support.errors import CheckpointError
from lockstep.text.tokenizer import Tokenizer, load_gguf_tokenizer


class GgufCheckpoint(Checkpoint):
    """Opening one checks the header of every file, and that the model is one that Lockstep can run."""

    chooses_types = True

    def __init__(self, name: str, path: Path, commit: str | None = None) -> None:
        self.name, self.path, self.commit, self.metadata = name, path, commit, {}
        self._header = header = read_headers(path)
        try:
            self.config = read_config(header)
            decoder = read_architecture(self.config, max_seq_len=1).config
            spare_layers = header.metadata.get(f"{header.metadata['general.architecture']}.nextn_predict_layers", 0)
            self._views = dict(list_views(header.tensors, self.config["model_type"], decoder, spare_layers))
        except CheckpointError as error:
            raise CheckpointError(f"{path}: {str(error).removeprefix('config.json: ')}") from None
        self.entries = {tensor_name: view.entry for tensor_name, view in self._views.items()}

    def generation_config(self) -> dict[str, Any]:
        return read_generation_config(self._header.metadata)

    def tokenizer(self) -> Tokenizer | None:
        return load_gguf_tokenizer(self._header.metadata)

    def read_quantized(self, tensor_name: str, index: tuple[slice, ...]) -> Quantized:
        return self._views[tensor_name].read_quantized(*index)

    def _read(self, tensor_name: str, index: tuple[slice, ...]) -> Tensor:
        return self._views[tensor_name].read(index)
