"""Checks in a subprocess that a large grammar is safe to compile.

llguidance recurses along a chain of rules or of $refs, and a few thousand links overflow its stack, which would crash
the server. Also, a slow compilation cannot be interrupted inside our own process.
"""

import subprocess
import sys

from vattn.runtime.errors import InvalidRequestError

MAX_UNCHECKED_CHARACTERS = 8192  # A grammar of this size cannot hold such a chain.
TIMEOUT_SECONDS = 10

# The compiling thread gets a quarter of the stack that the server's threads have, as a safety margin.
SCRIPT = """
import resource, sys, threading, llguidance
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(2 << 20)
threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=[sys.stdin.read()]).start()
"""


def check_in_subprocess(grammar: str) -> None:
    if len(grammar) <= MAX_UNCHECKED_CHARACTERS:
        return
    try:
        command = [sys.executable, "-P", "-c", SCRIPT]
        subprocess.run(command, input=grammar, text=True, capture_output=True, timeout=TIMEOUT_SECONDS, check=True)
    except subprocess.TimeoutExpired:
        raise InvalidRequestError(
            f"The schema or grammar is too large: it did not compile in {TIMEOUT_SECONDS} s."
        ) from None
    except subprocess.CalledProcessError as error:
        if error.returncode > 0:
            raise ChildProcessError(f"The subprocess that checks a grammar did not start: {error.stderr}") from None
        raise InvalidRequestError("The schema or grammar is too large: its rules or $refs nest too deeply.") from None
