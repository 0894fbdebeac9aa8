"""The address and limits of `winsum serve`."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from winsum.errors import InputError
from winsum.settings import PositiveInt, Precision, SequenceLength, define_setting

_MAX_BUFFERED_BODY_COUNT = 32


@dataclass(frozen=True)
class ServeSettings:
    """Server"""

    model: str | None = define_setting(
        None, "a model directory, trained or exported, or a name on the Hugging Face Hub"
    )
    host: str = define_setting(
        "127.0.0.1", "the address to listen on; 0.0.0.0 accepts remote clients, without authentication"
    )
    port: Annotated[int, Meta(ge=0, le=65535)] = define_setting(8000, "the port to listen on; 0 selects a free port")
    device: str | None = define_setting(None, "cpu, cuda or cuda:N; by default a GPU if there is one")
    precision: Precision = define_setting("auto", "floating-point precision")
    workers: Annotated[int, Meta(ge=1, le=256)] = define_setting(2, "number of batches summarized concurrently")
    max_batch: PositiveInt = define_setting(128, "maximum number of texts in a batch that combines several requests")
    max_body_bytes: PositiveInt = define_setting(
        1 << 20, f"maximum size of a request body; all buffered bodies may total {_MAX_BUFFERED_BODY_COUNT} times this"
    )
    max_texts: PositiveInt = define_setting(256, "maximum number of texts in a request")
    max_beam_size: Annotated[int, Meta(ge=1, le=1024)] = define_setting(16, "maximum beam_size and n_best in a request")
    max_summary_length: SequenceLength = define_setting(256, "maximum min_length and max_length in a request")
    max_request_tokens: PositiveInt = define_setting(
        1 << 17, "maximum of texts * beam_size * max_length, the tokens to decode, in a request and in a batch"
    )
    max_queue: PositiveInt = define_setting(1024, "number of pending texts at which new requests get status 503")
    max_connections: PositiveInt = define_setting(
        4096, "maximum number of open connections; additional ones are closed"
    )
    body_seconds: Annotated[float, Meta(gt=0, le=3600)] = define_setting(
        10.0, "timeout in seconds for receiving a request body"
    )

    def __post_init__(self) -> None:
        if not self.model:
            raise InputError("--model is required: a trained or exported model directory, such as DIR/model")
        if not self.host.strip():  # an empty host would bind to all interfaces
            raise InputError("--host cannot be blank")

    @property
    def max_buffered_bytes(self) -> int:
        return _MAX_BUFFERED_BODY_COUNT * self.max_body_bytes
