"""`chat-worker chat`."""

from harness.models import SMOLLM
from harness.processes import run_to_end, worker
from harness.tgi_server import ErrorEvent, TgiServer, says
from tests.support.shop import shop_worker

LOREM = {"backend": "lorem", "backend_option": ["delay=0", "words=5"]}
SUM = '{"name": "calculator", "arguments": {"expression": "6*7"}}'


async def test_the_real_model_answers_through_the_embedded_queue():
    outcome = await run_to_end(
        "chat", "What is the capital of France?", model=SMOLLM, temperature=0, max_tokens=12, threads=1
    )
    assert (outcome.returncode, outcome.stdout.partition(".")[0]) == (0, "The capital of France is Paris")


async def test_without_redis_server_it_runs_on_fakeredis_and_reads_stdin_and_dotenv(tmp_path):
    (tmp_path / ".env").write_text("CHAT_WORKER_BACKEND=lorem\nCHAT_WORKER_MAX_TOKENS=2")
    outcome = await run_to_end("chat", stdin="Hi", env={"PATH": str(tmp_path)}, cwd=tmp_path)
    assert (outcome.returncode, len(outcome.stdout.split()), outcome.stderr) == (0, 2, "")


async def test_on_a_fleet_it_finds_the_only_model_and_refuses_another(redis):
    async with worker(coordinator=redis.url, **LOREM):
        found = await run_to_end("chat", "Hi", coordinator=redis.url, backend="tgi", concurrency=2)
        wrong = await run_to_end("chat", "Hi", coordinator=redis.url, model="other")
    assert (found.returncode, len(found.stdout.split())) == (0, 5)
    assert found.stderr.endswith("Not used: --backend, --concurrency\n")
    assert (wrong.returncode, wrong.stderr) == (
        2,
        "chat-worker: No worker serves other. Served now: lorem.\n",
    )


async def test_on_a_fleet_it_says_what_is_missing_and_a_pipe_approves_nothing(redis):
    empty = await run_to_end("chat", "Hi", coordinator=redis.url)
    assert (empty.returncode, "Start one with `chat-worker run`" in empty.stderr) == (2, True)
    async with shop_worker(redis) as shop:
        lacking = await run_to_end("chat", "Hi", coordinator=redis.url, tools="dates.py")
        piped = await run_to_end("chat", stdin='refund {"order": 7}', coordinator=redis.url, tools="refund")
    assert (lacking.returncode, "no worker of shop has dates." in lacking.stderr) == (2, True)
    assert (piped.returncode, piped.stdout.startswith("Done: "), shop.refunded) == (0, True, [])


async def test_a_required_call_without_tools_is_refused_in_terms_of_flags():
    outcome = await run_to_end("chat", "Hi", tool_choice="required", **LOREM)
    assert (outcome.returncode, outcome.stderr) == (2, "chat-worker: --tool-choice required needs --tools.\n")


async def test_a_failed_reply_exits_non_zero_and_a_model_cannot_drive_the_terminal():
    async with TgiServer(generate=says("a\x1b[2J", "b"), faults=[ErrorEvent("generation", "Boom", 1)]) as tgi:
        outcome = await run_to_end("chat", "Hi", backend_url=tgi.url, tokenizer="none", retry_timeout=0)
    assert (outcome.returncode, outcome.stdout, outcome.stderr.endswith("Boom\n")) == (1, "a[2J\n", True)


async def test_tool_steps_are_shown_apart_from_the_answer():
    def model(inputs, parameters):
        return ["It is **42**."] if "<tool_response>\n" in inputs else [SUM]

    async with TgiServer(generate=model) as tgi:
        options = {
            "backend_url": tgi.url,
            "tokenizer": "none",
            "tools": "calculator",
            "tool_choice": "required",
        }
        outcome = await run_to_end("chat", "6 times 7?", **options)
    assert outcome.stdout == "It is **42**.\n"
    assert outcome.stderr.endswith('[tool] calculator {"expression": "6*7"}\n[result] 42\n')


async def test_a_tool_gets_the_secrets_of_the_command_line(tmp_path):
    def model(inputs, parameters):
        return ["Done."] if "<tool_response>\n" in inputs else ['{"name": "sign_in", "arguments": {}}']

    plugin = tmp_path / "bank.py"
    plugin.write_text(
        "from worker import CallContext, tool\n"
        "@tool\n"
        "def sign_in(context: CallContext) -> bool:\n"
        "    'Sign in.'\n"
        "    return context.secrets['bank'] == 't0ken=='\n"
    )
    async with TgiServer(generate=model) as tgi:
        options = {"backend_url": tgi.url, "tokenizer": "none", "tools": plugin, "tool_choice": "required"}
        outcome = await run_to_end("chat", "Hi", secret="bank=t0ken==", **options)
    assert outcome.stderr.endswith("[result] true\n")
