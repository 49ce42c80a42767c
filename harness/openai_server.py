"""Stand-ins for the OpenAI-compatible servers. Each refuses, and misreads, what the real one does.

async with OpenAiServer(flavor="vllm") as server:
    ...                 # `Received.inputs` is the text that the model saw, and `parameters` the whole body
"""

import json
import time
from dataclasses import dataclass
from functools import partial

from aiohttp import web

from harness.model_server import END_OF_THOUGHT, ErrorEvent, HttpError, ModelServer, Received, document, sse

FLAVORS = ("vllm", "sglang", "llamacpp", "ollama", "tgi", "webui", "openai")
DONE = b"data: [DONE]\n\n"

_OWNERS = {"ollama": "library", "webui": "user", "openai": "system"}
_REASONING_FIELDS = {"vllm": "reasoning", "ollama": "reasoning"}
_OPENAI_FIELDS = {
    *("model", "messages", "prompt", "stream", "stream_options", "max_tokens", "max_completion_tokens"),
    *("temperature", "top_p", "frequency_penalty", "presence_penalty", "logit_bias", "seed", "stop", "user"),
    *("logprobs", "top_logprobs", "response_format", "tools", "tool_choice", "parallel_tool_calls"),
    "reasoning_effort",
}
_BUDGETS = {"max_tokens", "max_completion_tokens"}


@dataclass(kw_only=True)
class OpenAiServer(ModelServer):
    flavor: str = "vllm"
    other_models: tuple = ()
    prefix: str = "/v1"
    echoes: bool = False
    """Begin a continuation with the text that it was given, as some releases do."""
    version: tuple = (3, 3, 0)
    """TGI's."""
    weights: str | None = None
    """Where the model was loaded from, if it is served under another name."""
    thinks: bool = False
    """The template opens a thought, and what precedes `END_OF_THOUGHT` is sent as reasoning."""
    continues_thoughts: bool = True
    """False for a llama.cpp build, or a template, that closes the last message's thought."""
    renders_thoughts: bool = True
    """False for a template that leaves every message's reasoning out."""
    closes_last_turn: bool = False
    """Ollama's renderers for some models close the assistant's last message, and open another."""
    template: str = "any"
    """`alternating` wants the user and the assistant in turn, and `no_system` also refuses that role.
    `one_system` shows only the first system message, without a word."""
    has_tools: bool = True
    """False for a server without a tool parser, or a model without tools."""
    draining: bool = False
    vllm_version: tuple = (0, 35)
    max_completion_tokens: int | None = None
    """The highest budget that OpenAI, or an SGLang with --context-length, takes."""
    refused_fields: tuple = ()
    """What this model of OpenAI's does not take."""

    def _routes(self):
        own = {
            "vllm": [document("/health", dict), web.post("/tokenize", self._tokenize)],
            "sglang": [
                web.get("/ready", self._ready),
                document(
                    "/model_info", lambda: {"model_path": self._path, "has_image_understanding": self.sees}
                ),
                document("/server_info", lambda: {"tool_call_parser": "qwen" if self.has_tools else None}),
            ],
            "llamacpp": [
                document("/health", lambda: {"status": "ok"}),
                document("/props", lambda: {"model_path": self._path, "modalities": {"vision": self.sees}}),
                web.post("/apply-template", self._apply_template),
            ],
            "ollama": [
                document("/api/version", lambda: {"version": "0.12.0"}),
                web.post("/api/show", self._show),
            ],
            "webui": [
                document("/v1/internal/health", lambda: {"status": "ok"}),
                document("/v1/internal/model/info", lambda: {"model_name": self._path}),
            ],
            "tgi": [
                document("/health", dict),
                document("/info", self._info),
                web.post("/tokenize", self._tokenize_as_tgi),
            ],
        }
        return [
            *own.get(self.flavor, ()),
            document(f"{self.prefix}/models", self._models),
            web.post(f"{self.prefix}/chat/completions", partial(self._complete, chat=True)),
            web.post(f"{self.prefix}/completions", partial(self._complete, chat=False)),
        ]

    @property
    def _path(self):
        return self.weights or self.model_id

    async def _apply_template(self, request):
        return web.json_response({"prompt": self._render(await request.json())[0]})

    async def _tokenize(self, request):
        body = await request.json()
        if problem := next(
            (it for message in body["messages"] for it in self._media_problems(message)), None
        ):
            return web.json_response(self._error(problem, 400), status=400)
        pieces = self._render(body)[0].replace(" ", " Ġ").split(" ")
        return web.json_response({"token_strs": pieces if body.get("return_token_strs") else None})

    async def _ready(self, request):
        return web.Response(status=503 if self.draining else 200)

    async def _show(self, request):
        able = {"completion": True, "tools": self.has_tools, "thinking": self.thinks, "vision": self.sees}
        return web.json_response({"capabilities": [name for name, has in able.items() if has]})

    def _info(self):
        version = ".".join(map(str, self.version))
        model = {"model_id": self._path, "model_pipeline_tag": "image-text-to-text" if self.sees else None}
        return model | {"version": version, "max_total_tokens": self.max_total_tokens}

    def _models(self):
        limit = {"max_model_len": self.max_total_tokens} if self.flavor in ("vllm", "sglang") else {}
        owner = self.model_id if self.flavor == "tgi" else _OWNERS.get(self.flavor, self.flavor)
        names = (self.model_id, *self.other_models)
        models = [{"id": name, "owned_by": owner, "created": time.time()} | limit for name in names]
        if self.flavor == "vllm":
            models[0]["root"] = self._path
        return {"object": "list", "data": models}

    async def _complete(self, request, *, chat):
        body = await request.json()
        if not body.get("messages" if chat else "prompt"):
            return web.json_response(self._error("the input is missing", 400), status=400)
        inputs, prefill = self._render(body) if chat else (body["prompt"], "")
        if not chat and self.flavor == "ollama":
            inputs = f"user: {inputs}\nassistant:"
        limit = body.get("max_completion_tokens" if chat and self.flavor == "openai" else "max_tokens")
        limit = limit or body.get("max_tokens")
        if self.flavor == "ollama" and body.get("_debug_render_only"):
            return web.json_response({"_debug_info": {"rendered_template": inputs}})
        fills_context = (chat and self.flavor != "tgi") or self.flavor in ("llamacpp", "ollama")
        limit = limit or (max(self.max_total_tokens - self.count_tokens(inputs), 1) if fills_context else 16)
        received = Received(inputs, body, dict(request.headers))
        refusal = self._refusal(body, self.count_tokens(inputs), limit)
        return await self._answer(request, received, refusal, self._events(received, limit, prefill, chat))

    def _render(self, body):
        """The prompt, and the reply so far if this server takes the last message for that."""
        *turns, last = body["messages"]
        continues = {
            "vllm": body.get("continue_final_message"),
            "sglang": body.get("continue_final_message"),
            "webui": body.get("continue_"),
            "tgi": self.version >= (3, 0),
            "openai": False,
            "ollama": not self.closes_last_turn,
        }.get(self.flavor, True)
        prefill = thought = ""
        if last["role"] == "assistant" and continues:
            prefill, thought = last["content"].rstrip(), self._thought_in(last)
        else:
            turns.append(last | {"role": "user"} if self.flavor == "sglang" else last)
        if self.template == "one_system":
            turns[1:] = [turn for turn in turns[1:] if turn["role"] != "system"]
        history = "".join(f"{turn['role']}: {_flattened(turn['content'])}\n" for turn in turns)
        return f"{history}assistant:{thought}{prefill}", prefill

    def _thought_in(self, message):
        """How the thought of a message that is continued is rendered. SGLang renders only the content."""
        if not self.thinks or self.flavor == "sglang":
            return ""
        thought = (message.get("reasoning_content") or "").strip() if self.renders_thoughts else ""
        thought = thought and f" {thought}"
        if message["content"]:
            return thought + END_OF_THOUGHT
        if self.flavor == "llamacpp":
            return thought if self.continues_thoughts else ""
        return thought + END_OF_THOUGHT

    def _refusal(self, body, length, limit):
        flavor, most = self.flavor, self.max_total_tokens
        if flavor in ("vllm", "ollama", "openai") and body.get("model") not in (
            self.model_id,
            *self.other_models,
        ):
            return HttpError(404, json.dumps(self._error("The model does not exist.", 404)))
        if problem := self._template_problem(body.get("messages", ())):
            if flavor == "llamacpp":
                return HttpError(500, json.dumps(self._error(f"Error: Jinja Exception: {problem}", 500)))
            if flavor == "tgi":
                return ErrorEvent("validation", f"Template error: syntax error: {problem}")
            return HttpError(400, json.dumps(self._error(problem, 400)))
        problem = next(self._problems(body), None)
        if flavor == "tgi":
            limit = min(limit, 1024) if self.version >= (3, 0) else limit
            if length + limit > most:
                problem = (
                    f"`inputs` tokens + `max_new_tokens` must be <= {most}. "
                    f"Given: {length} `inputs` tokens and {limit} `max_new_tokens`"
                )
            return problem and ErrorEvent("validation", f"Input validation error: {problem}")
        context = f"This model's maximum context length is {most} tokens"
        if limit > (self.max_completion_tokens or limit) and body.keys() & _BUDGETS:
            problem = (
                f"max_completion_tokens is too large: {limit}."
                f"This model supports at most {self.max_completion_tokens} completion tokens."
            )
        elif flavor == "vllm" and self.vllm_version < (0, 35) and length < most < length + limit:
            problem = self._older_vllm_overflow(context, length, limit)
        elif flavor == "vllm" and limit > most:
            problem = f"max_tokens={limit} cannot be greater than max_model_len={most}."
        elif flavor == "vllm" and length >= most:
            problem = f"{context}. However, your prompt contains {length} input tokens."
        elif flavor == "sglang" and length + limit > most:
            problem = f"{context} on this server. You requested a total of {length + limit} tokens."
        elif flavor == "openai" and length + limit > most:
            problem = f"{context}. However, you requested {length + limit} tokens."
        return problem and HttpError(400, json.dumps(self._error(problem, 400)))

    def _older_vllm_overflow(self, context, length, limit):
        if self.vllm_version >= (0, 19):
            return (
                f"{context}. However, you requested {limit} output tokens and your prompt contains at least "
                f"{self.max_total_tokens - limit + 1} input tokens, for a total of at least "
                f"{self.max_total_tokens + 1} tokens."
            )
        if self.vllm_version >= (0, 10):
            return (
                f"'max_tokens' or 'max_completion_tokens' is too large: {limit}. "
                f"{context} and your request has {length} input tokens."
            )
        return f"{context}. However, you requested {length + limit} tokens ({length} in the messages)."

    def _template_problem(self, messages):
        roles = [message["role"] for message in messages]
        if self.template == "no_system" and "system" in roles:
            return "System role not supported"
        turns = roles[1:] if roles[:1] == ["system"] else roles
        alternates = turns and all(role == ("user", "assistant")[n % 2] for n, role in enumerate(turns))
        if self.template in ("alternating", "no_system") and not alternates:
            return "Conversation roles must alternate user/assistant/user/assistant/..."
        return None

    def _problems(self, body):
        flavor, chat = self.flavor, "messages" in body
        if body.get("stream") is not True:
            yield "this stand-in only streams"
        if not 0 <= body.get("seed", 0) < 2 ** (64 if flavor == "tgi" else 63):
            yield "seed is out of range"
        if "top_logprobs" in body and body.get("logprobs") is not True:
            yield "top_logprobs needs logprobs"
        if "logprobs" in body and (type(body["logprobs"]) is bool) != chat:
            yield "logprobs has the wrong type"
        for name in body.keys() & set(self.refused_fields):
            yield f"Unsupported parameter: '{name}' is not supported with this model."
        if "tools" in body and not self.has_tools and flavor == "vllm":
            yield '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
        if "tools" in body and not self.has_tools and flavor == "ollama":
            yield f"registry.ollama.ai/library/{self.model_id} does not support tools"
        if flavor == "ollama" and body.get("reasoning_effort", "none") != "none" and not self.thinks:
            yield f'"{self.model_id}" does not support thinking'
        if "tools" not in body and body.keys() & {"tool_choice", "parallel_tool_calls"}:
            yield "tool_choice needs tools"
        for message in body.get("messages", ()):
            yield from self._media_problems(message)
            if message["role"] == "tool" and "tool_call_id" not in message:
                yield "a tool message needs tool_call_id"
            if any(
                not isinstance(call["function"]["arguments"], str) for call in message.get("tool_calls", ())
            ):
                yield "arguments must be a string"
            elif flavor != "openai" and not all(map(_has_object_arguments, message.get("tool_calls", ()))):
                yield "Unterminated string starting at: line 1 column 2 (char 1)"
        if flavor in ("vllm", "openai") and body.get("temperature", 1) > 2:
            yield "temperature must be in [0, 2]"
        if flavor == "sglang" and body.get("repetition_penalty", 1) > 2:
            yield "repetition_penalty must be in (0, 2]"
        if flavor == "openai" and (form := body.get("response_format", {}).get("json_schema", {})).get(
            "strict"
        ):
            schema = form["schema"]
            if schema.get("additionalProperties") is not False:
                yield "'additionalProperties' is required to be supplied and to be false"
            if set(schema.get("required", ())) != set(schema.get("properties", ())):
                yield "'required' must name every property"
        if flavor == "openai" and (unknown := body.keys() - _OPENAI_FIELDS):
            yield f"Unrecognized request argument supplied: {min(unknown)}"
        if (
            flavor == "vllm"
            and body.get("continue_final_message")
            and body.get("add_generation_prompt", True)
        ):
            yield "Cannot set both `continue_final_message` and `add_generation_prompt` to True."
        if flavor == "sglang" and (body.get("top_k") == 0 or (chat and body.get("return_token_ids"))):
            yield "top_k must be -1 or at least 1, and chat streams have no token ids"
        if flavor == "tgi":
            if not 0 < body.get("top_p", 0.5) < 1:
                yield "`top_p` must be > 0.0 and < 1.0"
            if body.get("presence_penalty", 0) + 2 <= 0:
                yield "`repetition_penalty` must be strictly positive"
            if "response_format" in body and "tools" in body:
                yield "Grammar and tools are mutually exclusive"
            form = body.get("response_format", {"type": "regex", "value": ""})
            if "value" not in form or (form["type"] == "json" and "properties" not in form["value"]):
                yield "Grammar must have a 'properties' field"

    def _media_problems(self, message):
        parts = message["content"] if isinstance(message.get("content"), list) else ()
        for part in parts:
            if part["type"] == "image_url" and not self.sees:
                yield f"{self.model_id} is not a multimodal model"
            if part["type"] == "image_url" and message["role"] != "user":
                yield "Image URLs are only allowed for messages with role 'user'"
            if part["type"] == "file" and (self.flavor != "openai" or not part["file"].get("filename")):
                yield "Unknown part type: file"

    def _error(self, message, status):
        if self.flavor == "sglang":
            return {"object": "error", "message": message, "code": status}
        return {"error": {"message": message, "type": "Error", "code": status}}

    def _error_event(self, fault):
        status = {"validation": 400, "overloaded": 503}.get(fault.error_type, 500)
        if self.flavor == "ollama":
            return sse({"choices": [{"index": 0, "delta": {"content": ""}, "finish_reason": None}]})
        if self.flavor == "tgi":
            return sse({"error": {"message": fault.message, "http_status_code": 422}}) + DONE
        return sse({"error": {"message": fault.message, "type": "Error", "code": status}}) + DONE

    def _events(self, received, limit, prefill, chat):
        """One item for each token, so that faults and holds count tokens."""
        body, tgi = received.parameters, self.flavor == "tgi"
        opening = {"role": "assistant", "content": prefill if self.echoes else ""}
        pending = sse({"choices": [{"index": 0, "delta": opening}]}) if chat else b""
        # The webui takes the reply so far for part of its answer: in the text, the count and the reason.
        echo = prefill if self.flavor == "webui" else ""
        echoed = self.count_tokens(echo)
        thinking = self.thinks and chat and END_OF_THOUGHT not in received.inputs.rpartition("assistant:")[2]
        for index, token, reason in self._tokens(received.inputs, body, limit):
            is_kept = body.get("skip_special_tokens") is False or token["text"] in body.get(
                "preserved_tokens", ()
            )
            is_spelled = not chat and (tgi or (is_kept and reason != "eos_token"))
            text = "" if token["special"] and not is_spelled else token["text"]
            if thinking and text == END_OF_THOUGHT:
                thinking, text = False, ""
            field = _REASONING_FIELDS.get(self.flavor, "reasoning_content") if thinking else "content"
            text, echo, count = echo + text, "", echoed + index
            reason = "length" if reason and count >= limit else reason
            choice = {"index": 0} | ({"delta": {field: text}} if chat else {"text": text})
            if tgi and not chat:
                choice["finish_reason"] = reason or ""
            else:
                choice["finish_reason"] = "stop" if reason == "eos_token" else reason
            if body.get("logprobs") and (chat or self.flavor not in ("tgi", "ollama")):
                choice["logprobs"] = _logprobs(token, body, chat)
            if body.get("return_token_ids") and self.flavor == "vllm":
                choice["token_ids"] = [token["id"]]
            pending += sse({"choices": [choice]})
            if reason and body.get("stream_options", {}).get("include_usage"):
                usage = {"prompt_tokens": self.count_tokens(received.inputs), "completion_tokens": count}
                pending += sse({"choices": [], "usage": usage})
            yield pending + (DONE if reason else b"")
            pending = b""


def _flattened(content):
    """A message's text, with each image as a Markdown link, which is how TGI writes it."""
    if not isinstance(content, list):
        return content
    return "".join(
        f"![]({part['image_url']['url']})" if part["type"] == "image_url" else part.get("text", "")
        for part in content
    )


def _has_object_arguments(call):
    """A server with a template parses the arguments, to give them to it."""
    try:
        return isinstance(json.loads(call["function"]["arguments"]), dict)
    except ValueError:
        return False


def _logprobs(token, body, chat):
    text, logprob = token["text"], token["logprob"]
    top = {
        text + "?" * rank: logprob - rank
        for rank in range(body.get("top_logprobs" if chat else "logprobs", 0))
    }
    if not chat:
        return {"tokens": [text], "token_logprobs": [logprob], "top_logprobs": [top]}
    others = [{"token": other, "logprob": value} for other, value in top.items()]
    return {"content": [{"token": text, "logprob": logprob, "top_logprobs": others}]}
