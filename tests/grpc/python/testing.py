"""The messages and services of Debian's grpc/testing/test.proto, compiled when this is imported."""

import gzip
import os
import tempfile

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_tools import protoc

INITIAL = "x-grpc-test-echo-initial"
TRAILING = "x-grpc-test-echo-trailing-bin"
DETAILS = "grpc-status-details-bin"
# A response has this header, in seconds, if its call has a deadline.
TIME_LEFT = "x-time-left"
WELL_KNOWN = os.path.join(os.path.dirname(protoc.__file__), "_proto")


def compile_proto(folder, *names):
    with tempfile.NamedTemporaryFile() as out:
        arguments = [f"-I{folder}", f"-I{WELL_KNOWN}", "--include_imports", f"-o{out.name}"]
        if protoc.main(["protoc", *arguments, *names]) != 0:
            raise SystemExit(f"cannot compile {names} in {folder}; is grpc-proto installed?")
        files = descriptor_pb2.FileDescriptorSet.FromString(out.read()).file
    pool = descriptor_pool.DescriptorPool()
    for file in files:
        pool.Add(file)
    return pool


_POOL = compile_proto("/usr/share/grpc-proto", "grpc/testing/test.proto")


def message(name, **fields):
    descriptor = _POOL.FindMessageTypeByName(f"grpc.testing.{name}")
    return message_factory.GetMessageClass(descriptor)(**fields)


def methods(service):
    """Each method's name, its kind as grpcio spells it, and its request and reply classes."""
    for method in _POOL.FindServiceByName(f"grpc.testing.{service}").methods:
        streams = (method.client_streaming, method.server_streaming)
        kind = "_".join("stream" if streamed else "unary" for streamed in streams)
        classes = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        yield method.name, kind, *classes


# grpcio does not tell whether a message came compressed, except by leaving it so.
LEAVE_COMPRESSED = ("grpc.per_message_decompression", 0)


def unpack(raw):
    """The bytes of a message that grpcio has left as it came, and whether it was compressed."""
    return (gzip.decompress(raw), True) if raw.startswith(b"\x1f\x8b") else (raw, False)


def zeros(size):
    return {"body": bytes(size)}


def pem(name):
    """The CA, CERTIFICATE or KEY for mutual TLS, or nothing for plain text."""
    return os.environb.get(name.encode())
