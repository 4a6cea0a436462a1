"""A loopback server that speaks Gemini's, OpenAI's and Anthropic's protocols, and keeps a tally."""

import json
import re
import socket
import struct
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CLIENTS = {"Gemini": "gemini-2.5-flash", "LiteLlm": "openai/gpt-4o-mini"}


@dataclass
class Answer:
    text: str = "ok"
    tool: str | None = None
    arguments: dict | None = None
    status: int = 200
    report_usage: bool = True
    cut_off: bool = False
    continuation: bool = False
    reset: bool = False
    stops_early: bool = False
    bills_the_most: bool = False
    """As many tokens as the request has bytes, and all that its cap allows, even if it fails."""
    retry_after: str | None = None
    message: str = "secret words"
    finish_reason: str | None = None
    """What to send in place of the usual finish reason."""
    body: dict | str | None = None
    """What to send in place of the usual body. `provider_errors` has the providers' own."""


@dataclass
class Exchange:
    number: int
    model: str
    raw: bytes
    tokens: int = 0
    failed: bool = False

    @property
    def text(self):
        return self.raw.decode()

    @property
    def body(self):
        return json.loads(self.raw)

    @property
    def cap(self):
        body = self.body
        options = body.get("generationConfig") or body.get("generation_config") or body
        names = ("maxOutputTokens", "max_output_tokens", "max_tokens", "max_completion_tokens")
        return max(options.get(name) or 0 for name in names) or 1_000_000

    @property
    def most_tokens(self):
        options = self.body.get("generationConfig", self.body)
        choices = options.get("candidateCount") or options.get("n") or 1
        return len(json.dumps(self.body, ensure_ascii=False).encode()), self.cap * choices


class Provider(ThreadingHTTPServer):
    """Set `answer` to a function from an `Exchange` to an `Answer`."""

    request_queue_size = 128
    keep_alive = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.exchanges = []
        self.hung_up = threading.Semaphore(0)
        self.lock = threading.Lock()
        self.answer = lambda exchange: Answer(f"Draft {exchange.number}")

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A cancelled client hangs up, which is no news."""

    def tally(self, model=None):
        """Return the requests and the tokens billed, for one model or for all."""
        seen = [each for each in self.exchanges if model in (None, each.model)]
        return len(seen), sum(each.tokens for each in seen)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def finish(self):
        self.server.hung_up.release()
        super().finish()

    def log_message(self, *_):
        pass

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        gemini = re.search(r"/models/([^:]+):", self.path)
        model = gemini[1] if gemini else json.loads(raw)["model"]
        with self.server.lock:
            exchange = Exchange(len(self.server.exchanges) + 1, model, raw)
            self.server.exchanges.append(exchange)
        answer = self.server.answer(exchange)
        prompt, output = len(raw) // 4, len(answer.text) // 4 + 1
        if answer.bills_the_most:
            prompt, output = exchange.most_tokens
            exchange.tokens = prompt + output
        exchange.failed = answer.reset or answer.status != 200 or answer.body is not None
        if answer.reset:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return self.connection.close()
        stream = "streamGenerateContent" in self.path or exchange.body.get("stream")
        if exchange.failed:
            error = {"code": answer.status, "message": answer.message, "status": "DENIED"}
            body = {"error": error} if answer.body is None else answer.body
            text = body if isinstance(body, str) else json.dumps(body)
            if stream and answer.status == 200:
                return self._send(200, "text/event-stream", text and f"data: {text}\n\n")
            return self._send(answer.status, "application/json", text, answer.retry_after)
        exchange.tokens = prompt + output
        protocol = _gemini if gemini else _BY_PATH.get(self.path.rpartition("/")[2], _openai)
        chunks = protocol(answer, model, prompt, output, stream)
        if not stream:
            return self._send(200, "application/json", json.dumps(chunks[0]))
        chunks = chunks[:1] if answer.stops_early else chunks
        end = "data: [DONE]\n\n" if protocol is _openai else ""
        return self._send(200, "text/event-stream", "".join(map(_event, chunks)) + end)

    def _send(self, status, content_type, text, retry_after=None):
        self.send_response(status)
        if retry_after is not None:
            self.send_header("Retry-After", retry_after)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(text.encode())))
        self.send_header("Connection", "keep-alive" if self.server.keep_alive else "close")
        self.end_headers()
        self.wfile.write(text.encode())


def _event(chunk):
    name = f"event: {chunk['type']}\n" if "type" in chunk else ""
    return f"{name}data: {json.dumps(chunk)}\n\n"


def _gemini(answer, model, prompt, output, stream):
    def chunk(part, output, **fields):
        usage = {
            "promptTokenCount": prompt,
            "candidatesTokenCount": output,
            "totalTokenCount": prompt + output,
        }
        return {
            "candidates": [{"content": {"role": "model", "parts": [part]}, **fields}],
            "modelVersion": f"{model}-001",
        } | ({"usageMetadata": usage} if answer.report_usage else {})

    finish = {"finishReason": "MAX_TOKENS" if answer.cut_off else "STOP"}
    if answer.finish_reason:
        finish = {"finishReason": answer.finish_reason.upper()}
    if answer.continuation:
        finish = {"finishReason": "CONTINUATION", "continuationToken": "bW9yZQ=="}
    if answer.tool:
        call = {"name": answer.tool, "args": answer.arguments or {}}
        return [chunk({"functionCall": call}, output, **finish)]
    if stream:
        return [
            chunk({"text": answer.text[:1]}, 0),
            chunk({"text": answer.text[1:]}, output, **finish),
        ]
    return [chunk({"text": answer.text}, output, **finish)]


def _openai(answer, model, prompt, output, stream):
    message = {"role": "assistant", "content": answer.text}
    finish = answer.finish_reason or ("length" if answer.cut_off else "stop")
    if answer.tool:
        function = {"name": answer.tool, "arguments": json.dumps(answer.arguments or {})}
        call = {"index": 0, "id": "call_1", "type": "function", "function": function}
        message, finish = {"role": "assistant", "tool_calls": [call]}, "tool_calls"
    counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    usage = {"usage": counts} if answer.report_usage else {}
    head = {"id": "reply", "created": 1, "model": model}
    if not stream:
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return [{**head, "object": "chat.completion", "choices": [choice], **usage}]
    head["object"] = "chat.completion.chunk"
    return [
        {**head, "choices": [{"index": 0, "delta": message}]},
        {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
        {**head, "choices": [], **usage},
    ]


def _anthropic(answer, model, prompt, output, stream):
    block = {"type": "text", "text": answer.text}
    stop = {"stop_reason": answer.finish_reason or ("max_tokens" if answer.cut_off else "end_turn")}
    if answer.tool:
        call = {"id": "call_1", "name": answer.tool, "input": answer.arguments or {}}
        block, stop = {"type": "tool_use", **call}, {"stop_reason": "tool_use"}
    usage = {"input_tokens": prompt, "output_tokens": output}
    head = {"id": "reply", "type": "message", "role": "assistant", "model": model, "usage": usage}
    if not stream:
        return [{**head, "content": [block], **stop}]
    return [
        {"type": "message_start", "message": {**head, "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": usage},
        {"type": "message_stop"},
    ]


def _responses(answer, model, prompt, output, stream):
    """Whole texts only, as with `_interactions`."""
    content = [{"type": "output_text", "text": answer.text, "annotations": []}]
    message = {"id": "message", "type": "message", "role": "assistant", "content": content}
    usage = {"input_tokens": prompt, "output_tokens": output, "total_tokens": prompt + output}
    head = {"id": "reply", "object": "response", "model": model, "status": "completed"}
    return [{**head, "output": [message], "usage": usage}]


def _interactions(answer, model, prompt, output, stream):
    step = {"type": "model_output", "content": [{"type": "text", "text": answer.text}]}
    usage = {"total_input_tokens": prompt, "total_output_tokens": output}
    head = {"id": "reply", "model": model, "status": "completed"}
    return [{**head, "steps": [step], "usage": {**usage, "total_tokens": prompt + output}}]


_BY_PATH = {"messages": _anthropic, "responses": _responses, "interactions": _interactions}
