import grpc
import pytest

from vattn.runtime import errors
from vattn.runtime.api.grpc.status import MIN_TRANSPORT_LIMIT, STATUSES, error_of, status_of

MISLEADING = "larger than max --max-body-size maximum context length code=other"


@pytest.mark.parametrize("request_bytes", [10, 2 * MIN_TRANSPORT_LIMIT])
@pytest.mark.parametrize("kind", STATUSES)
def test_an_error_keeps_its_class_whatever_its_message_says(kind, request_bytes):
    error = error_of(*status_of(kind(MISLEADING)), "address", request_bytes)
    assert type(error) is kind
    assert str(error).endswith(MISLEADING)


def test_a_refusal_with_no_code_is_told_by_the_size_of_the_request():
    def raised(request_bytes):
        return type(error_of(grpc.StatusCode.RESOURCE_EXHAUSTED, "", "address", request_bytes))

    assert raised(MIN_TRANSPORT_LIMIT) is errors.OverloadedError
    assert raised(MIN_TRANSPORT_LIMIT + 1) is errors.TooLargeError
