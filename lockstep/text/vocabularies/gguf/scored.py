"""The encoder for vocabularies that give each token a score. The sentencepiece library runs it."""

import struct
from collections.abc import Iterable, Iterator

from sentencepiece import SentencePieceProcessor

from lockstep.support.errors import first_line
from lockstep.text.vocabularies.gguf.table import TokenTable
from lockstep.text.vocabularies.pieces import LEAVE_SPACES_ALONE

# The library reads only protocol buffers. These are the parts of one that are the same for every vocabulary.
_BPE = b"\x12\x02\x18\x02"  # trainer_spec { model_type: BPE }
_UNKNOWN = b"\x0a\x07\x0a\x03< >\x18\x02"  # pieces { piece: "< >", type: UNKNOWN }
_SCORE = b"\x15"  # A float32 follows this tag.


class ScoredEncoder:
    """This is Llama 2's kind. Of all neighbours that make a token, those with the highest score merge first."""

    def __init__(self, table: TokenTable) -> None:
        self.adds_space = table.flag("add_space_prefix", True)
        self.adds_bos = table.flag("add_bos_token", True)
        self._ids, self._unknown = table.ids, table.token_id("unknown_token_id", 0)
        scores = table.numbers("scores", 0.0)
        # No merge makes a token with a space, since spaces have become "▁" by then. The library refuses a NUL.
        pieces = ((token, scores[index]) for token, index in table.ids.items() if not {" ", "\0"} & set(token))
        self._pieces = SentencePieceProcessor()
        try:
            self._pieces.load_from_serialized_proto(_serialized_model(pieces))
        except (OverflowError, RuntimeError, ValueError) as error:
            table.fail("tokens", f"and their scores are not a sentencepiece vocabulary ({first_line(error)})")

    def encode(self, text: str) -> list[int]:
        return [token_id for piece in self._pieces.encode_as_pieces(text) for token_id in self._ids_of(piece)]

    def token_bytes(self, token: str) -> bytes:
        return token.replace("▁", " ").encode()

    def _ids_of(self, piece: str) -> Iterator[int]:
        """A piece is a token, or else a run of characters that the library does not know. Those fall back to bytes."""
        for part in [piece] if piece in self._ids else piece:
            spelled = [part] if part in self._ids else [f"<0x{byte:02X}>" for byte in part.encode()]
            if all(token in self._ids for token in spelled):
                yield from (self._ids[token] for token in spelled)
            elif self._unknown is not None:
                yield self._unknown


def _serialized_model(pieces: Iterable[tuple[str, float]]) -> bytes:
    """Each piece becomes `pieces { piece: ..., score: ... }`."""
    messages = (_first_field(piece.encode()) + _SCORE + struct.pack("<f", score) for piece, score in pieces)
    return b"".join([_UNKNOWN, *map(_first_field, messages), _BPE, LEAVE_SPACES_ALONE])


def _first_field(content: bytes) -> bytes:
    """Field number 1 of a message. Its length is written seven bits at a time."""
    header, length = bytearray(b"\x0a"), len(content)
    while length > 0x7F:
        header.append(0x80 | length & 0x7F)
        length >>= 7
    return bytes([*header, length]) + content
