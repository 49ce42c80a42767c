"""Each way to install the project, run from outside the checkout. They share one set of dependencies."""

import asyncio
import json
import os
import platform
import re
import shlex
import shutil
import signal
import sys
import sysconfig
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
import pytest

from harness.models import SMOLLM
from harness.processes import ROOT, START_DEADLINE, Process, clean_environment
from harness.redis_servers import RedisServer, free_port
from harness.tgi_server import TgiServer
from harness.waiting import soon
from tests.deploy.images import build, is_in_context, read_images
from tests.deploy.programs import find, output_of
from worker import Client

HI = [{"role": "user", "content": "Hi"}]
HAS_KERNEL = (sys.platform, platform.machine()) == ("linux", "x86_64") and bool(shutil.which("c++"))
RUNS_KERNEL = HAS_KERNEL and "avx2" in Path("/proc/cpuinfo").read_text()
DEVELOPMENT = Path(sysconfig.get_path("purelib"))
# Modules are compiled once, when they are first imported. Compiling them all would take longer than the rest.
OUTSIDE = clean_environment({"PYTHONPATH": "", "PIP_COMPILE": "false", "PYTHONDONTWRITEBYTECODE": ""})


@dataclass(frozen=True)
class Install:
    venv: Path
    environment: dict[str, str]

    @property
    def packages(self):
        [folder] = self.venv.glob("lib/python*/site-packages")
        return folder

    def borrowing(self, packages, *without):
        for path in packages.iterdir():
            if not re.match("|".join(["worker$", ".*chat_worker", "__pycache__", *without]), path.name):
                (self.packages / path.name).symlink_to(path)
        return self

    @asynccontextmanager
    async def start(self, command, folder, **variables):
        folder.mkdir(exist_ok=True)
        with (folder / "stdout").open("wb") as out, (folder / "stderr").open("wb") as log:
            options = {"env": self.environment | variables, "cwd": folder, "stdout": out, "stderr": log}
            started = await asyncio.create_subprocess_exec(
                *command, stdin=asyncio.subprocess.DEVNULL, **options
            )
        process, family = Process(started, folder), psutil.Process(started.pid)
        try:
            yield process
        finally:
            if process.returncode is None:
                for child in family.children():
                    child.terminate()
            await process.kill()
            print(process.log, file=sys.stderr)

    async def run(self, command, folder, **variables):
        async with self.start(command, folder, **variables) as process:
            await process.wait(deadline=START_DEADLINE)
            return process


def install_alone(requirement, venv, **variables):
    """A new environment with only the project in it."""
    output_of(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = (sys.executable, "-m", "pip", "--python", venv / "bin/python")
    output_of(*pip, "install", "--no-deps", "--no-cache-dir", requirement, env=OUTSIDE | variables, cwd=venv)
    return Install(venv, OUTSIDE | {"PATH": f"{venv}/bin{os.pathsep}{OUTSIDE['PATH']}"})


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of what a commit of the working tree would hold."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    folder = tmp_path_factory.mktemp("checkout")
    listed = output_of("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    # Without the variables by which a hook or a user's settings would steer git.
    git = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for arguments in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m Test"):
        output_of("git", *arguments.split(), env=git, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def from_source(checkout, sdist, tmp_path_factory):
    """Futures of the installs from the sdist and from git."""
    folder = tmp_path_factory.mktemp("from-source")
    with ThreadPoolExecutor(1) as pool:
        yield {
            "sdist": pool.submit(install_alone, sdist, folder / "sdist"),
            "git": pool.submit(
                install_alone, f"git+{checkout.as_uri()}", folder / "git", CXX=f"{folder}/absent"
            ),
        }


@pytest.fixture(scope="module")
def relay(checkout, root, from_source):
    """What the relay image's own commands install. The installs from source are built meanwhile."""
    images = read_images()
    python = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{OUTSIDE['PATH']}"}
    build(images["wheel"], checkout, root, OUTSIDE | python)
    environment = build(images["relay"], checkout, root, OUTSIDE | python)
    shutil.rmtree(root / "src")
    return Install(root / "opt/venv", environment | {"CHAT_WORKER_HOST": "127.0.0.1"})


@pytest.fixture(scope="module")
def wheel(relay, root):
    [path] = root.glob("wheels/*.whl")
    return path


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """Built from the real checkout, with everything that lies about in it."""
    folder = tmp_path_factory.mktemp("sdist")
    output_of(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder, ROOT)
    [path] = folder.iterdir()
    return path


@pytest.fixture(scope="module")
def bare(relay, wheel, tmp_path_factory):
    """The wheel with no extra."""
    venv = tmp_path_factory.mktemp("bare")
    install = install_alone(wheel, venv).borrowing(relay.packages, "mcp", "opentelemetry(?!_api)")
    # OpenTelemetry's API, which every install has, shares its folder with the extra's packages.
    of_the_extra = shutil.ignore_patterns("sdk", "exporter", "proto", "semconv")
    shutil.copytree(relay.packages / "opentelemetry", install.packages / "opentelemetry", ignore=of_the_extra)
    return install


@pytest.fixture(scope="module")
def with_torch(wheel, tmp_path_factory):
    """The wheel with the extra `local`."""
    venv = tmp_path_factory.mktemp("local")
    return install_alone(wheel, venv).borrowing(DEVELOPMENT, "bitsandbytes")


def test_the_dockerfile_passes_the_linter():
    assert json.loads(output_of(find("dockerfile-utils"), "lint", "--json", ROOT / "Dockerfile")) == []


@pytest.mark.parametrize("target", ["relay", "cuda"])
def test_an_image_runs_as_a_numbered_user_with_its_models_in_a_volume(target):
    image = read_images()[target]
    # Kubernetes can tell only from a number that a user is not root.
    assert int(image.last("USER").partition(":")[0]) > 0
    assert image.last("VOLUME") == image.environment["HF_HOME"]
    assert image.last("EXPOSE") == image.environment["CHAT_WORKER_PORT"]


def test_no_secret_or_local_build_reaches_an_image():
    private = [".env", "keys.toml", "deploy/.env", ".git/config", ".venv/bin/pip", "worker/native/kernel.so"]
    assert list(filter(is_in_context, [*private, "worker/cli/app.py"])) == ["worker/cli/app.py"]


def test_the_images_name_only_extras_that_exist(relay):
    [metadata] = relay.packages.glob("chat_worker-*/METADATA")
    lists = re.findall(r"(?:EXTRAS=|\.whl\)\[)([\w,]+)", (ROOT / "Dockerfile").read_text())
    extras = set(re.findall("Provides-Extra: (.+)", metadata.read_text()))
    assert set(",".join(lists).split(",")) == extras - {"dev"}


async def test_the_relay_image_serves_without_torch_is_healthy_and_stops_at_sigterm(relay, root, tmp_path):
    assert not list(relay.packages.glob("torch*"))
    image, port = read_images()["relay"], {"CHAT_WORKER_PORT": str(free_port())}
    init, *command = image.command()

    async def health():
        return (await relay.run(image.health_check, tmp_path / "probe", **port)).returncode

    assert await health() == 1
    with RedisServer() as redis:
        async with TgiServer(model_id=SMOLLM) as tgi, Client(redis.url) as client:
            settings = {"CHAT_WORKER_COORDINATOR": redis.url, "CHAT_WORKER_BACKEND_URL": tgi.url, **port}
            async with relay.start([find(init), *command], tmp_path, **settings) as container:
                await container.ready()
                assert await health() == 0
                final = await soon((await client.submit(HI, model=SMOLLM)).result())
                assert final.text == tgi.text_for(tgi.requests[0].inputs)
                container.signal(signal.SIGTERM)
                assert (await container.wait(), "Draining" in container.log) == (0, True)
    assert list(root.glob("data/hub/models--*/snapshots/*/tokenizer.json"))


async def check_that_it_serves(install, checkout, folder, *, with_kernel):
    package = install.packages / "worker"
    for source in filter(Path.is_file, (checkout / "worker").rglob("*")):
        assert (package / source.relative_to(checkout / "worker")).is_file(), f"{source} is missing"
    assert bool(list(package.rglob("kernel-*.so"))) == with_kernel

    find("redis-server")
    command = ["chat-worker", "up", "--port=0", "--backend=lorem", "--backend-option=delay=0"]
    async with install.start(command, folder) as fleet:
        await fleet.listening()
        assert await fleet.get("/") == (200, (package / "gateway/static/index.html").read_text())
        body = {"messages": HI, "max_tokens": 5}
        async with aiohttp.request("POST", f"{fleet.url}/v1/chat/completions", json=body) as response:
            assert len((await response.json())["choices"][0]["message"]["content"].split()) == 5
        fleet.signal(signal.SIGTERM)
        assert await fleet.wait() == 0


async def test_the_wheel_serves(bare, checkout, tmp_path):
    await check_that_it_serves(bare, checkout, tmp_path, with_kernel=HAS_KERNEL)


async def test_the_sdist_serves_and_holds_nothing_that_git_ignores(
    sdist, from_source, relay, checkout, tmp_path
):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {name for name in names if not (checkout / name).exists()} == {"PKG-INFO"}
    install = from_source["sdist"].result().borrowing(relay.packages)
    await check_that_it_serves(install, checkout, tmp_path, with_kernel=HAS_KERNEL)


async def test_an_install_from_git_serves_even_without_a_compiler(from_source, relay, checkout, tmp_path):
    install = from_source["git"].result().borrowing(relay.packages)
    await check_that_it_serves(install, checkout, tmp_path, with_kernel=False)


async def test_the_wheel_answers_with_the_real_model(with_torch, tmp_path):
    options = [f"--model={SMOLLM}", "--device=cpu", "--temperature=0", "--max-tokens=12", "--log-level=info"]
    chat = await with_torch.run(["chat-worker", "chat", *options, "What is the capital of France?"], tmp_path)
    assert (chat.returncode, "Paris" in chat.stdout) == (0, True)
    assert ("on the native" in chat.log) == RUNS_KERNEL


@pytest.mark.parametrize(
    ("extra", "brings", "flags"),
    [
        ("local", "torch", []),
        ("mcp", "mcp", ["--backend=lorem", "--tools=mcp:true"]),
        ("otel", "opentelemetry-sdk", ["--backend=lorem", "--otlp-endpoint={closed}"]),
        ("quantize", "bitsandbytes", [f"--model={SMOLLM}", "--quantize=nf4"]),
    ],
)
async def test_a_missing_extra_gives_the_command_that_installs_it(
    extra, brings, flags, bare, with_torch, tmp_path
):
    install = with_torch if extra == "quantize" else bare
    flags = [flag.format(closed=f"http://127.0.0.1:{free_port()}") for flag in flags]
    chat = await install.run(["chat-worker", "chat", *flags, "Hi"], tmp_path)
    assert (chat.returncode, chat.log.count("\n")) == (2, 1)
    assert ("--backend-url" in chat.log) == (extra == "local")

    # With no index, pip shows that it takes the installed project, and what it would fetch for the extra.
    advice = shlex.split(chat.log.partition("Run: ")[2])
    pip = await install.run(
        [*advice, "--dry-run", "--no-index", "--isolated"],
        tmp_path,
        PIP_CONFIG_FILE=os.devnull,
    )
    assert f"Requirement already satisfied: chat-worker[{extra}]" in pip.stdout
    [metadata] = install.packages.glob("chat_worker-*/METADATA")
    assert re.search(f"Requires-Dist: {brings}\\b.*extra == '{extra}'", metadata.read_text())
