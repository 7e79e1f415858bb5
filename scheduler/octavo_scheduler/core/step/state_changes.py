"""What a step's chunks do with their recurrent states, where that is not the usual."""

from octavo_common.protos import worker_pb2 as pb


class StateChanges(list[pb.StateChange]):
    def pack(self, message: pb.Step) -> None:
        message.state_changes.extend(self)
