"""OpenAI's request and response types, to and from engine requests. The server and batch jobs both speak them."""

from pallasite.protocol.bodies import read_json
from pallasite.protocol.calls import CHAT_URL, COMPLETIONS_URL
from pallasite.protocol.embeddings import EMBEDDINGS_URL
from pallasite.protocol.endpoints import AnyCall, prepare
from pallasite.protocol.errors import ApiError
from pallasite.protocol.responses.call import RESPONSES_URL

__all__ = [
    "CHAT_URL",
    "COMPLETIONS_URL",
    "EMBEDDINGS_URL",
    "RESPONSES_URL",
    "AnyCall",
    "ApiError",
    "prepare",
    "read_json",
]
