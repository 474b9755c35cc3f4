"""A memory plan as a step carries it, and what a result has in place of a token."""

from typing import Any

from vattn.kvmem.plan import Copy, Map, Plan, Unmap
from vattn.protos.worker_pb2 import MemoryPlan

NOT_FINITE = -2


def write_plan(plan: Plan, message: MemoryPlan) -> None:
    message.step, message.pool_bytes = plan.step, plan.pool_bytes
    lists: list[tuple[Any, Any]] = [(plan.now, message.now), (plan.copies, message.copies), (plan.ahead, message.ahead)]
    for calls, field in lists:
        for call in calls:
            field.add(**call._asdict())


def read_plan(message: MemoryPlan) -> Plan:
    def read(call: MemoryPlan.Call) -> Map | Unmap:
        if call.HasField("fence"):
            return Unmap(call.group, call.req_id, call.start, call.fence)
        return Map(call.group, call.req_id, call.start, call.end, call.source if call.HasField("source") else None)

    copies = [Copy(call.group, call.req_id, call.start, call.end, call.source) for call in message.copies]
    return Plan(message.step, [*map(read, message.now)], copies, [*map(read, message.ahead)], message.pool_bytes)
