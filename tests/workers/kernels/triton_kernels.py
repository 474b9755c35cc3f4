"""Finds the project's Triton kernels in its source, so that a test can tell if it has left one out."""

import ast
from pathlib import Path

import vattn.workers


def triton_kernel_names():
    """The functions with @triton.jit that no other such function calls. The host launches these."""
    functions = [
        node
        for path in Path(vattn.workers.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef) and any("triton.jit" in ast.unparse(each) for each in node.decorator_list)
    ]
    called = {ast.unparse(node.func) for each in functions for node in ast.walk(each) if isinstance(node, ast.Call)}
    names = [function.name for function in functions if function.name not in called]
    assert len(names) == len(set(names)), (
        "Two kernels have the same name, so one could hide that the other is untested."
    )
    return set(names)
