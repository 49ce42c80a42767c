"""Reads the Dockerfile, and carries it out in a folder that stands for the root, without an engine."""

import json
import re
import shlex
import shutil
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from dockerfile_parse import DockerfileParser

from harness.processes import ROOT
from tests.deploy.programs import output_of

_FOLDERS = re.compile(r"(?<![\w/.$}])/(?=(src|wheels|opt|data|app)\b)")
_FOR_ROOT_ONLY = ("apt-get ", "useradd ")


@dataclass
class Image:
    instructions: list[tuple[str, str]] = field(default_factory=list)

    def last(self, name):
        return [value for instruction, value in self.instructions if instruction == name][-1]

    @property
    def environment(self):
        return dict(pair for name, value in self.instructions if name == "ENV" for pair in _pairs(value))

    def command(self, arguments=None):
        return json.loads(self.last("ENTRYPOINT")) + (arguments or json.loads(self.last("CMD")))

    @property
    def health_check(self):
        return json.loads(self.last("HEALTHCHECK").partition(" CMD ")[2])


def read_images():
    """Each stage, with the instructions of the stages that it is built on."""
    images = {}
    with (ROOT / "Dockerfile").open("rb") as file:
        for line in DockerfileParser(fileobj=file).structure:
            if line["instruction"] == "FROM":
                parent, _, name = line["value"].split()
                image = images[name] = Image(list(images.get(parent, Image()).instructions))
            elif line["instruction"] != "COMMENT":
                image.instructions.append((line["instruction"], line["value"]))
    return images


def is_in_context(path):
    """Whether .dockerignore lets a build see this file. The last rule that matches wins."""
    parts, seen = path.split("/"), True
    for rule in (ROOT / ".dockerignore").read_text().splitlines():
        pattern = rule.removeprefix("!")
        names = parts if pattern.startswith("**/") else parts[:1]
        if any(fnmatchcase(name, pattern.removeprefix("**/")) for name in names):
            seen = rule.startswith("!")
    return seen


def build(image, checkout, root, environment):
    """Run an image's steps, bar those that change the system. Returns the environment of its processes."""
    environment, arguments = dict(environment), {}
    for instruction, written in image.instructions:
        value = _FOLDERS.sub(f"{root}/", written)
        if instruction == "ARG":
            arguments |= _pairs(value)
        elif instruction == "ENV":
            environment |= {name: text.replace("$PATH", environment["PATH"]) for name, text in _pairs(value)}
        elif instruction in ("WORKDIR", "VOLUME"):
            (root / written.lstrip("/")).mkdir(parents=True)
        elif instruction == "COPY":
            _copy(checkout, *written.split(), root)
        elif instruction == "RUN" and not value.startswith(_FOR_ROOT_ONLY):
            # Stages share the folder, so a mount from another stage is there already.
            script = re.sub(r"^--mount=type=bind,from=\w+,source=(\S+),target=\1 ", "", value)
            output_of("sh", "-c", script, env=arguments | environment, cwd=root)
    return environment


def _copy(checkout, source, target, root):
    paths = [path for path in checkout.glob("**/*" if source == "." else source) if path.is_file()]
    for path in (path.relative_to(checkout) for path in paths):
        if is_in_context(path.as_posix()):
            copy = root / target.lstrip("/") / (path if source == "." else "")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(checkout / path, copy)


def _pairs(value):
    return [tuple(word.split("=", 1)) for word in shlex.split(value)]
