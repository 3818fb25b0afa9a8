"""Plays one scripted reply on a connection, faults included."""

from collections.abc import Iterable
from itertools import islice

from resilience.testing.answer import compose
from resilience.testing.protocols.base import Protocol, encode
from resilience.testing.protocols.openai import Models
from resilience.testing.reply import Reply
from resilience.testing.request import Request
from resilience.testing.server import LAST_CHUNK, Connection, head, http_chunk


class Exchange:
    """A request and its reply. Building one notes on the request what it is billed."""

    def __init__(self, id: str, request: Request, protocol: Protocol | None, reply: Reply) -> None:
        if protocol is None:
            protocol = Models()  # for its error bodies
            if reply.body is None and reply.status < 300:
                reply = _not_found(request)
        self._protocol, self._reply = protocol, reply
        self._refused = reply.status >= 300 and reply.error_after is None
        cap = protocol.output_cap(request.body) if protocol.runs_model else None
        self._answer = answer = compose(id, request, reply, cap)
        answer.usage.output_tokens = protocol.billed_output(answer)
        self._streams = request.stream and protocol.runs_model
        failed = reply.error_after is not None and not (self._streams and reply.error_after)
        unanswered = self._refused or failed or reply.hang or reply.reset
        request.billed = protocol.runs_model and not unanswered
        if request.billed and reply.body is None and isinstance(reply.usage, bool | None):
            request.usage = answer.usage

    def play(self, connection: Connection) -> bytes:
        """Send all but the last bytes, and return those.

        The caller sends them once it has counted the response as finished, so that a client
        which has its whole reply never finds it still open.
        """
        self._hold_back(connection)
        reply, protocol, answer = self._reply, self._protocol, self._answer
        if reply.body is None and self._streams and not self._refused:
            connection.send(self._head(protocol.stream_type) + http_chunk(protocol.start(answer)))
            self._send_chunks(connection, islice(protocol.chunks(answer), reply.breaks_after))
            return self._finish_stream(connection)
        body = self._body()
        if reply.breaks_after is None or reply.error_after is not None:
            return self._head(reply.content_type, len(body)) + body
        # A plain reply has no chunks: it breaks before its body, or halfway through.
        sent = body[: len(body) // 2] if reply.breaks_after else b""
        connection.send(self._head(reply.content_type) + http_chunk(sent))
        return self._break_off(connection, keep_alive=b" ")

    def _hold_back(self, connection: Connection) -> None:
        reply = self._reply
        while reply.wait_for is not None and not reply.wait_for.wait(0.05):
            connection.pause(1e-4)  # notices a client that has gone
        connection.pause(None if reply.hang else reply.delay)
        if reply.reset:
            connection.reset_on_close()
            raise ConnectionResetError

    def _body(self) -> bytes:
        reply, protocol = self._reply, self._protocol
        if isinstance(reply.body, bytes):
            return reply.body
        if isinstance(reply.body, str):
            return reply.body.encode()
        if reply.body is not None:
            return encode(reply.body)
        if self._refused or reply.error_after is not None:
            return encode(protocol.error(protocol.fault(reply)))
        return encode(protocol.whole(self._answer))

    def _head(self, content_type: str, length: int | None = None) -> bytes:
        reply, protocol = self._reply, self._protocol
        headers = {"content-type": content_type, protocol.request_id_header: self._answer.id}
        if length is None:
            headers["transfer-encoding"] = "chunked"
        else:
            headers["content-length"] = str(length)
        if self._refused:
            headers |= protocol.error_headers(protocol.fault(reply))
        headers |= {name.lower(): value for name, value in reply.headers.items()}
        return head(reply.status if reply.error_after is None else 200, headers)

    def _send_chunks(self, connection: Connection, chunks: Iterable[bytes]) -> None:
        for number, chunk in enumerate(chunks):
            if number:
                connection.pause(self._reply.chunk_delay)
            connection.send(http_chunk(chunk))

    def _finish_stream(self, connection: Connection) -> bytes:
        reply, protocol = self._reply, self._protocol
        if reply.breaks_after is None:
            return http_chunk(protocol.end(self._answer)) + LAST_CHUNK
        if reply.error_after is not None:
            return http_chunk(protocol.error_event(protocol.fault(reply))) + LAST_CHUNK
        return self._break_off(connection, protocol.keep_alive())

    def _break_off(self, connection: Connection, keep_alive: bytes) -> bytes:
        reply = self._reply
        while reply.stall_after is not None:
            connection.pause(reply.keep_alive or None)
            connection.send(http_chunk(keep_alive))
        if reply.cut_after is not None:
            connection.interrupt()
            raise ConnectionAbortedError
        return LAST_CHUNK


def _not_found(request: Request) -> Reply:
    return Reply(
        status=404,
        error_code="unknown_url",
        error_message=f"The fake provider does not know {request.method} {request.path}. "
        "Script a Reply(body=...) for it.",
    )
