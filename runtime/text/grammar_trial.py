"""Compiles a large grammar in a process of its own first.

llguidance recurses along a chain of rules or of $refs, and a few thousand links overflow its stack, which would end
the server. Nor can a compilation be interrupted.
"""

import subprocess
import sys

from vattn.runtime.errors import InvalidRequestError

HARMLESS_CHARACTERS = 8192  # too few for such a chain
SECONDS = 10

# Its stack is a quarter of what the server's threads have.
TRIAL = """
import resource, sys, threading, llguidance
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(2 << 20)
threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=[sys.stdin.read()]).start()
"""


def try_out(grammar: str) -> None:
    if len(grammar) <= HARMLESS_CHARACTERS:
        return
    try:
        command = [sys.executable, "-P", "-c", TRIAL]
        subprocess.run(command, input=grammar, text=True, capture_output=True, timeout=SECONDS, check=True)
    except subprocess.TimeoutExpired:
        raise InvalidRequestError(f"The schema or grammar is too large: it did not compile in {SECONDS} s.") from None
    except subprocess.CalledProcessError as error:
        if error.returncode > 0:
            raise ChildProcessError(f"The trial of a grammar did not start: {error.stderr}") from None
        raise InvalidRequestError("The schema or grammar is too large: its rules or $refs nest too deeply.") from None
