"""The settings of a worker and of the terminal chat.

A setting with the name of a field of `BackendOptions` reaches the backend with no further code.
"""

from typing import Annotated, Literal

from pydantic import Field

from worker.interface import BackendOptions
from worker.protocol import JsonObject
from worker.queue.layout import DEFAULT_LEASE, DEFAULT_RETENTION
from worker.queue.partitions import MAX_PARTITIONS
from worker.reply.watchdog import Timeouts
from worker.settings.base import AnyCase, Bytes, Count, FromJson, Group, Items, Pairs, Seconds

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class QueueSettings(Group, title="Queue"):
    """Where jobs come from."""

    coordinator: str | None = Field(None, repr=False)
    """Where jobs come from: a Redis URL (redis://, rediss://, redis+sentinel://, redis+cluster://, unix://)
    or an Open-Assistant server (ws://, wss://)."""
    coordinator_key: str | None = Field(None, repr=False)
    """The Redis password, or the Open-Assistant API key."""


class WorkSettings(Group, title="Work"):
    """How many jobs a worker holds, and how long it waits for things."""

    concurrency: Count = BackendOptions.concurrency
    """How many replies a worker makes at once."""
    takeover_margin: Annotated[float, Field(ge=0, le=4)] = 0.5
    """How far a full worker in front of a model server passes --concurrency to take a dead worker's
    replies, as a fraction of it. The local engine never does."""
    lease: Annotated[Seconds, Field(ge=0.5)] = DEFAULT_LEASE
    """Seconds after which a frozen or cut-off worker loses its jobs."""
    drain_timeout: Annotated[float, Field(ge=0, le=86400)] = 120.0
    """Seconds for which a stopping worker goes on with replies that no other worker has room for."""
    approval_timeout: Seconds = 86400.0
    """Seconds for which a paused reply waits for an approval or an answer. Silence is a denial."""
    retention: Seconds = DEFAULT_RETENTION
    """Seconds for which Redis keeps a finished reply."""
    partitions: Annotated[int, Field(ge=1, le=MAX_PARTITIONS)] = 1
    """How many queues the model's jobs are spread over. Use a multiple of a Redis Cluster's shards."""
    startup_timeout: Seconds = 600.0
    """Seconds to wait at start for the backend, and for an Open-Assistant server."""


class BackendSettings(Group, title="Backend"):
    """Which backend makes the tokens, and how its server is reached."""

    backend: Annotated[str | None, AnyCase] = None
    """local, tgi, lightllm, openai, gradio, lorem or an installed one. Without it: local, or whatever
    answers at --backend-url."""
    backend_url: Items = Field([], repr=False)
    """The model server. Repeat it for several."""
    backend_key: str | None = Field(None, repr=False)
    """The model server's bearer token."""
    backend_user: str | None = None
    """The user name for basic authentication."""
    backend_password: str | None = Field(None, repr=False)
    """The password for basic authentication."""
    backend_header: Pairs = Field({}, repr=False)
    """A header for the model server, such as 'Cookie: a=b'. Repeatable."""
    backend_route: str | None = None
    """The path of the server's streaming route, if it is not the usual one."""
    backend_extra: Annotated[JsonObject, FromJson] = Field({})
    """A JSON object of the server's own options, sent with every request."""
    backend_option: Pairs = Field({})
    """NAME=VALUE for one kind of backend, such as fn_index=3. Repeatable."""
    model_defaults: bool = True
    """Give a sampling option that a request leaves out the model's own default. Otherwise it is off."""
    first_token_timeout: Seconds = Timeouts.first_token
    """Seconds that the backend may take over a first token."""
    stall_timeout: Seconds = Timeouts.stall
    """Seconds that the backend may take over any later token."""
    retry_timeout: Annotated[float, Field(ge=0, le=86400)] = Timeouts.retry
    """Seconds for which a failing backend is tried again before the reply fails."""


class ModelSettings(Group, title="Model"):
    """Which model is served, and under what name."""

    model: str | None = None
    """A hub id or a folder. Without it: the server's model, or SmolLM2-360M-Instruct for the local engine."""
    served_name: Annotated[str | None, Field(max_length=256)] = None
    """The name that callers use, which names the queue. Without it: the model."""


class PromptingSettings(Group, title="Model"):
    """How a chat becomes the model's prompt."""

    revision: str | None = None
    """The model's branch, tag or commit on the hub."""
    tokenizer: str | None = None
    """A hub id, a folder or 'none'. Without it: the model's, unless the server applies the chat template."""
    chat_template: str | None = None
    """oasst, chatml or a Jinja file. Without it: the model's own, else oasst."""
    response_template: str | None = None
    """How the model writes reasoning and calls, as names or a JSON file. Without it: found from the model."""
    max_context: Annotated[Count, Field(ge=2)] | None = None
    """The most tokens in a prompt and its reply together. Without it: the model's limit."""
    trust_remote_code: bool = False
    """Run the Python code that a model ships."""


class EngineSettings(Group, title="Local engine"):
    """How the local engine loads and runs the model."""

    device: Annotated[str, AnyCase] = BackendOptions.device
    """auto, cpu, mps, cuda or cuda:N. With auto, layers are spread over the visible GPUs."""
    dtype: Annotated[str, AnyCase] = BackendOptions.dtype
    """auto, float32, bfloat16 or float16."""
    quantize: Annotated[Literal["int8", "nf4"] | None, AnyCase] = None
    """Quantize the weights as they load: int8 or nf4."""
    kv_memory: Bytes | None = None
    """The size of the KV cache, such as 2GiB. Without it, it is sized from free memory."""
    threads: Count | None = None
    """CPU threads. Without it: the cores that this process may use."""


class GpuSettings(Group, title="Local engine"):
    """Whether `run` starts a worker for each GPU."""

    per_gpu: bool = False
    """Unless a model server is named, run one worker with the local engine for each visible GPU."""


class OpenAssistantSettings(Group, title="Open-Assistant"):
    """What only a worker of an Open-Assistant server needs."""

    model_config_name: str | None = None
    """The model configuration whose work this worker takes."""
    reconnect: bool = True
    """Connect again when the server drops the connection, in place of exiting."""
    stop_at_markers: bool = False
    """End a reply at any of the chat format's turn markers."""
    safety_url: str | None = Field(None, repr=False)
    """A safety server, asked about each job whose safety level is above 0."""


class ChatSettings(Group, title="Chat"):
    """The requests that the terminal chat makes."""

    system: str | None = None
    """A system prompt."""
    temperature: Annotated[float, Field(ge=0, le=1000)] = 0.4
    """0 always takes the likeliest token."""
    max_tokens: Count = 512
    """The most tokens in an answer."""
    tool_choice: Annotated[Literal["auto", "required"], AnyCase] = "auto"
    """With required, each answer starts with a call to one of --tools. A small model needs that."""


class TelemetrySettings(Group, title="Telemetry"):
    """Logs and traces."""

    log_level: Annotated[Literal["trace", "debug", "info", "warning", "error"], AnyCase] = "info"
    """trace, debug, info, warning or error. Only trace can show chat text."""
    log_format: Annotated[Literal["text", "json"], AnyCase] = "text"
    """text or json."""
    otlp_endpoint: str | None = Field(None, repr=False)
    """An OTLP/HTTP collector for traces. OTEL_EXPORTER_OTLP_ENDPOINT works too."""
