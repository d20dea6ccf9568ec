import ast
import subprocess
import sys
from dataclasses import fields
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from tritium.batch.params import SamplingParams
from tritium.engine.config.options import Options
from tritium.server.options import ServerOptions

ROOT = Path(__file__).parents[1]
# A layer imports only from lower numbers and from itself.
LEVELS = {
    "media": 0,
    "kernels": 1,
    "batch": 2,
    "compiler": 3,
    "models": 3,
    "engine": 4,
    "server": 5,
    "perf": 6,
    "cli": 7,
}


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()


def test_imports_run_one_way():
    seen = 0
    for layer in LEVELS:
        for path in (ROOT / "src" / "tritium" / layer).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    for parts in ((prefix + alias.name).split(".") for alias in node.names):
                        if parts[0] == "tritium" and len(parts) > 1 and parts[1] in LEVELS:
                            seen += 1
                            assert parts[1] == layer or LEVELS[parts[1]] < LEVELS[layer], f"{path}: {parts}"
    assert seen > 100


def engine_internals_used(source):
    """Return the private attributes of other objects that the code reads, and what it imports of core and worker."""
    harmless = {"_asdict", "_replace", "_exit"}  # of named tuples, and os._exit
    used = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            is_private = node.attr.startswith("_") and not node.attr.endswith("__") and node.attr not in harmless
            if is_private and ast.unparse(node.value) not in ("self", "cls"):
                used.append(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
            used += [name for name in names if name.startswith(("tritium.engine.core", "tritium.engine.worker"))]
    return used


def test_the_server_and_the_command_line_use_only_what_the_engine_offers_to_everyone():
    offender = "from tritium.engine import core\nself.engine._loop.call(self._ask)"
    assert engine_internals_used(offender) == ["tritium.engine.core", "_loop"]
    paths = [path for folder in ("server", "cli") for path in (ROOT / "src" / "tritium" / folder).rglob("*.py")]
    assert len(paths) > 30
    for path in paths:
        assert not engine_internals_used(path.read_text()), path


def test_the_kernels_folder_does_not_shadow_the_package_that_transformers_imports():
    assert not (ROOT / "kernels" / "__init__.py").exists()


def test_importing_and_help_load_neither_torch_nor_the_server():
    code = "import sys; from tritium.cli.main import run; run(['serve', '--help']);"
    assert python(code + "print({'torch', 'fastapi', 'uvicorn'} & {*sys.modules})").endswith("set()")


@pytest.mark.slow
@pytest.mark.parametrize("missing", ["triton", "fastapi flashinfer pydantic uvicorn uvloop httptools aiohttp"])
def test_the_engine_runs_without(missing, tiny):
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({missing.split()})); import tritium;"
        f"print(len(tritium.Engine({tiny!r}, device='cpu').generate('a', {{'max_new_tokens': 3}})['output_ids']))"
    )
    assert python(code) == "3"


def test_the_docs_list_every_option_as_defined_and_every_sampling_parameter():
    page = "".join((ROOT / "docs" / name).read_text() for name in ("options.md", "server.md", "sampling-parameters.md"))
    for option in fields(Options) + fields(ServerOptions):
        row = next(line for line in page.splitlines() if line.startswith(f"| `{option.name}` |"))
        assert option.metadata["help"] in row
        assert not option.default or f"`{option.default}`" in row
    for parameter in fields(SamplingParams):
        assert f"`{parameter.name}`" in page


def imports_by_module():
    """Return the modules that each of tritium's modules imports, also in functions and under TYPE_CHECKING."""
    package = ROOT / "src" / "tritium"
    linked_folders = [folder for folder in package.iterdir() if folder.is_symlink()]
    paths = {}
    for folder in (package, *linked_folders):
        for path in folder.rglob("*.py"):
            name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
            paths[name.removesuffix(".__init__")] = path
    del paths["tritium"]  # it imports its public names lazily

    imports = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imports[name].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    imports[name].add(submodule if submodule in paths else node.module)
    return imports


def test_no_modules_import_each_other_in_a_circle():
    imports = imports_by_module()
    assert "tritium.batch.scheduler" in imports["tritium.engine.builder"] & imports.keys()
    TopologicalSorter(imports).prepare()
