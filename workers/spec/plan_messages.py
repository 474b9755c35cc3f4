"""Converts a memory plan to the message that a step carries, and back."""

from vattn.kvmem.plan import Copy, Map, Plan, Unmap
from vattn.protos.worker_pb2 import MemoryPlan


def write_plan(plan: Plan, message: MemoryPlan) -> None:
    message.step, message.pool_bytes = plan.step, plan.pool_bytes
    for operations, field in (plan.now, message.now), (plan.copies, message.copies), (plan.ahead, message.ahead):
        for operation in operations:
            field.add(**operation._asdict())


def read_map(each: MemoryPlan.Operation) -> Map:
    return Map(each.group, each.req_id, each.start, each.end, each.source if each.HasField("source") else None)


def read_plan(message: MemoryPlan) -> Plan:
    def read(each: MemoryPlan.Operation) -> Map | Unmap:
        if each.HasField("fence"):
            return Unmap(each.group, each.req_id, each.start, each.fence)
        return read_map(each)

    copies = [Copy(each.group, each.req_id, each.start, each.end, each.source) for each in message.copies]
    return Plan(message.step, [*map(read, message.now)], copies, [*map(read, message.ahead)], message.pool_bytes)
