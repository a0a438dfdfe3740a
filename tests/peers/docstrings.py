"""Real texts of varied length, with labels: the docstrings of Python's own library, by package."""

import ast
import random
import sysconfig
from pathlib import Path

PACKAGES = [
    *["asyncio", "concurrent", "distutils", "email", "http", "idlelib", "importlib"],
    *["lib2to3", "logging", "multiprocessing", "tkinter", "unittest", "urllib", "xml"],
]
MOST_EACH = 160
TESTS = {"test", "tests", "idle_test"}


def labelled() -> list[tuple[str, str]]:
    """Each text with its package, in a fixed random order."""
    rows, draws = [], random.Random(0)
    for package in PACKAGES:
        files = sorted((Path(sysconfig.get_path("stdlib")) / package).rglob("*.py"))
        trees = [ast.parse(it.read_bytes()) for it in files if not TESTS & {*it.parts[-4:]}]
        kinds = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
        found = (
            ast.get_docstring(it)
            for tree in trees
            for it in ast.walk(tree)
            if isinstance(it, kinds)
        )
        texts = sorted({" ".join(it.split()) for it in found if it and len(it.split()) > 4})
        rows += [(text, package) for text in draws.sample(texts, min(len(texts), MOST_EACH))]
    draws.shuffle(rows)
    return rows
