"""Reads the two pickles in vLLM's formats, without importing or calling anything that they name."""

import base64
import io
import pickle
import pickletools
from collections.abc import Mapping

from vattn.runtime.errors import InvalidRequestError


def read_pickle(what: str, data: bytes, stand_ins: Mapping[str, object]) -> object:
    """`stand_ins` has a harmless value for each dotted name that the pickle may refer to. Any other is refused."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> object:
            if (dotted := f"{module}.{name}") not in stand_ins:
                raise pickle.UnpicklingError(f"it refers to {dotted[:100]}, which is not allowed")
            return stand_ins[dotted]

    try:
        for opcode, argument, _ in pickletools.genops(data):
            # BUILD could change a stand-in, and PUT makes the unpickler allocate a table of any size.
            if opcode.name == "BUILD" or (opcode.name.endswith("PUT") and int(argument or 0) > len(data)):
                raise pickle.UnpicklingError(f"its {opcode.name} is not allowed")
        return Unpickler(io.BytesIO(data)).load()
    except Exception as error:  # A damaged pickle can raise an error of any class.
        raise InvalidRequestError(f"{what} cannot be read: {str(error)[:200]}.") from None


def read_base64(what: str, text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise InvalidRequestError(f"{what} must be in standard base64, not in its URL-safe form.") from None
