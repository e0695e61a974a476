"""Fast, bit-exact text generation. These names are the public API; the subpackages are internal."""

from lockstep.engine.api.options import LoadOptions
from lockstep.engine.api.params import SamplingParams
from lockstep.engine.api.results import Chunk, Completion, Perplexity, Score, Timings
from lockstep.engine.api.streams import AsyncStream, Stream
from lockstep.engine.engine import Engine
from lockstep.engine.methods.beams import BeamSearch
from lockstep.engine.methods.strategies import Candidate, SamplingStrategy, Strategy, StrategyStep
from lockstep.engine.parallel.loss import vocab_parallel_cross_entropy
from lockstep.quantizing.saving import save_quantized
from lockstep.support.errors import (
    ArgumentError,
    BuildError,
    CheckpointError,
    EngineClosedError,
    EngineFailedError,
    InvalidTypeError,
    InvalidValueError,
    OutOfMemoryError,
    PromptTooLongError,
)
from lockstep.text.chat.conversation import Chat
from lockstep.text.tokenizer import Tokenizer
from lockstep.torchtune.decoder import TransformerDecoder, load_model
from lockstep.torchtune.generation import (
    generate,
    generate_next_token,
    multinomial_sample_one,
    sample,
    update_stop_tokens_tracker,
)
from lockstep.torchtune.masks import get_causal_mask_from_padding_mask, get_position_ids_from_padding_mask

__version__ = "0.1.0"
__all__ = [
    "ArgumentError",
    "AsyncStream",
    "BeamSearch",
    "BuildError",
    "Candidate",
    "Chat",
    "CheckpointError",
    "Chunk",
    "Completion",
    "Engine",
    "EngineClosedError",
    "EngineFailedError",
    "InvalidTypeError",
    "InvalidValueError",
    "LoadOptions",
    "OutOfMemoryError",
    "Perplexity",
    "PromptTooLongError",
    "SamplingParams",
    "SamplingStrategy",
    "Score",
    "Strategy",
    "StrategyStep",
    "Stream",
    "Timings",
    "Tokenizer",
    "TransformerDecoder",
    "generate",
    "generate_next_token",
    "get_causal_mask_from_padding_mask",
    "get_position_ids_from_padding_mask",
    "load_model",
    "multinomial_sample_one",
    "sample",
    "save_quantized",
    "update_stop_tokens_tracker",
    "vocab_parallel_cross_entropy",
]
