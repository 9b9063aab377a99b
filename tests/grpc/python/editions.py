"""Has a server echo messages of editions, and compares its bytes with protobuf's own.

The types come once from protoc and once from the server's reflection.
"""

import os
import sys

import grpc
from google.protobuf import descriptor_pool, message_factory, text_format
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from testing import compile_proto

SAMPLES = [
    "needed: 0",
    'needed: -1 explicit: 0 implicit: 0 named: "none" raw: ""',
    "needed: 1 explicit: 2 implicit: 3 packed: [0, 300] expanded: [UNIT_VOLT, UNIT_NONE]",
    "needed: 0 prefixed { needed: 1 } delimited { needed: 2 delimited { needed: 3 } }",
    "needed: 0 all_delimited { needed: 1 } all_delimited { needed: 2 } grade: GRADE_GOOD",
    'needed: 0 by_name { key: "a" value { needed: 1 } } chosen { needed: 2 }',
]
BATCHES = [
    "implicit: 0 explicit: STATE_NEW",
    "implicit: 0.5 expanded: [1, -2] packed: [3, -4]",
    "by_number { key: 1 value { explicit: STATE_DONE } }",
    *(f"delimited {{ {sample} }} prefixed {{ {sample} }}" for sample in SAMPLES),
]
CASES = {"awkward.editions.Samples": SAMPLES, "awkward.edition2024.Batches": BATCHES}

with grpc.insecure_channel(f"127.0.0.1:{sys.argv[1]}", [("grpc.enable_http_proxy", 0)]) as channel:
    folder = os.path.abspath("../../../proto/awkward")
    compiled = compile_proto(folder, "options.proto", "edition2024.proto")
    reflected = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
    for service, texts in CASES.items():
        types = (pool.FindServiceByName(service).methods[0].input_type for pool in (compiled, reflected))
        ours, theirs = map(message_factory.GetMessageClass, types)
        for text in texts:
            sent = text_format.Parse(text, ours()).SerializeToString()
            assert text_format.Parse(text, theirs()).SerializeToString() == sent, text
            assert channel.unary_unary(f"/{service}/Echo")(sent) == sent, text
