"""gRPC's interoperability client on grpcio. It runs the named cases against a port on loopback."""

import queue
import random
import sys
from types import SimpleNamespace

import grpc
from google.protobuf import descriptor_pool, message_factory
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from testing import DETAILS, INITIAL, LEAVE_COMPRESSED, TIME_LEFT, TRAILING
from testing import message, methods, pem, unpack, zeros

REQUEST_SIZES = [27182, 8, 1828, 45904]
REPLY_SIZES = [31415, 9, 2653, 58979]


def connect(port, *options):
    address, options = f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0), *options]
    if not pem("CA"):
        return grpc.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(pem("CA"), pem("KEY"), pem("CERTIFICATE"))
    return grpc.secure_channel(address, credentials, options)


def stub(service):
    calls = {
        name: getattr(channel, kind)(
            f"/grpc.testing.{service}/{name}", request.SerializeToString, reply.FromString
        )
        for name, kind, request, reply in methods(service)
    }
    return SimpleNamespace(**calls)


def same(found, wanted):
    if found != wanted:
        raise AssertionError(f"found {found!r:.200}, wanted {wanted!r:.200}")


def fails(code, call):
    try:
        call()
    except grpc.RpcError as error:
        same(error.code(), code)
        return error
    raise AssertionError(f"the call succeeded, and not with {code}")


def ask(sizes, size=0, **fields):
    wanted = [{"size": size} for size in sizes]
    return message(
        "StreamingOutputCallRequest", response_parameters=wanted, payload=zeros(size), **fields
    )


def open_ended(method, **options):
    """Begins a call whose requests are put in a queue, until None is."""
    requests = queue.SimpleQueue()
    return requests, method(iter(requests.get, None), **options)


def large_request(**fields):
    return message("SimpleRequest", response_size=314159, payload=zeros(271828), **fields)


def empty_unary():
    same(service.EmptyCall(message("Empty")), message("Empty"))


def large_unary():
    same(service.UnaryCall(large_request()).payload.body, bytes(314159))


def client_streaming():
    requests = (message("StreamingInputCallRequest", payload=zeros(n)) for n in REQUEST_SIZES)
    same(service.StreamingInputCall(requests).aggregated_payload_size, 74922)


def server_streaming():
    replies = service.StreamingOutputCall(ask(REPLY_SIZES))
    same([reply.payload.body for reply in replies], [bytes(n) for n in REPLY_SIZES])


def ping_pong():
    requests, replies = open_ended(service.FullDuplexCall)
    for sent, wanted in zip(REQUEST_SIZES, REPLY_SIZES):
        requests.put(ask([wanted], sent))
        same(next(replies).payload.body, bytes(wanted))
    requests.put(None)
    same(list(replies), [])


def empty_stream():
    same(list(service.FullDuplexCall(iter([]))), [])


def custom_metadata():
    sent = [(INITIAL, "test_initial_metadata_value"), (TRAILING, b"\xab\xab\xab")]
    _, unary = service.UnaryCall.with_call(large_request(), metadata=sent)
    duplex = service.FullDuplexCall(iter([ask([314159], 271828)]), metadata=sent)
    same(len(list(duplex)), 1)
    for call in unary, duplex:
        same(list(call.initial_metadata()), sent[:1])
        same(list(call.trailing_metadata()), sent[1:])


def echoed_status(text, **fields):
    request = message("SimpleRequest", response_status={"code": 2, "message": text}, **fields)
    error = fails(StatusCode.UNKNOWN, lambda: service.UnaryCall(request))
    same(error.details(), text)
    return error


def status_code_and_message():
    text = "test status message"
    echoed_status(text)
    replies = service.FullDuplexCall(iter([ask([], response_status={"code": 2, "message": text})]))
    same(fails(StatusCode.UNKNOWN, lambda: list(replies)).details(), text)


def special_status_message():
    echoed_status("\t\ntest with whitespace\r\nand Unicode BMP \u263a and non-BMP \U0001f608\t\n")


def unimplemented_method():
    fails(StatusCode.UNIMPLEMENTED, lambda: service.UnimplementedCall(message("Empty")))
    absent = channel.unary_unary("/grpc.testing.TestService/Absent")
    fails(StatusCode.UNIMPLEMENTED, lambda: absent(b""))


def unimplemented_service():
    absent = stub("UnimplementedService")
    fails(StatusCode.UNIMPLEMENTED, lambda: absent.UnimplementedCall(message("Empty")))


def cancel_after_begin():
    requests, call = open_ended(service.StreamingInputCall.future)
    same(call.cancel(), True)
    same(call.code(), StatusCode.CANCELLED)
    requests.put(None)


def cancel_after_first_response():
    requests, replies = open_ended(service.FullDuplexCall)
    requests.put(ask([31415], 27182))
    same(next(replies).payload.body, bytes(31415))
    same(replies.cancel(), True)
    fails(StatusCode.CANCELLED, lambda: next(replies))
    requests.put(None)


def timeout_on_sleeping_server():
    requests, replies = open_ended(service.FullDuplexCall, timeout=0.001)
    requests.put(ask([], 27182))
    fails(StatusCode.DEADLINE_EXCEEDED, lambda: next(replies))
    requests.put(None)


def deadline():
    _, call = service.UnaryCall.with_call(message("SimpleRequest"), timeout=1000)
    same(900 < float(dict(call.initial_metadata())[TIME_LEFT]) < 1100, True)


def status_details():
    error = echoed_status("with details", payload={"body": b"\x08\x02"})
    same(dict(error.trailing_metadata())[DETAILS], b"\x08\x02")


def client_compressed_unary():
    expecting = lambda value: large_request(expect_compressed={"value": value})
    fails(StatusCode.INVALID_ARGUMENT, lambda: service.UnaryCall(expecting(True)))
    for name in "Gzip", "Deflate", "NoCompression":
        request = expecting(name != "NoCompression")
        reply = service.UnaryCall(request, compression=grpc.Compression[name])
        same(reply.payload.body, bytes(314159))


def came_compressed(method, request):
    """Whether each reply to `request` is compressed."""
    with connect(sys.argv[1], LEAVE_COMPRESSED) as raw:
        call = raw.unary_stream(f"/grpc.testing.TestService/{method}")
        return [unpack(reply)[1] for reply in call(request.SerializeToString())]


def server_compressed_unary():
    for wanted in True, False:
        request = large_request(response_compressed={"value": wanted})
        same(service.UnaryCall(request).payload.body, bytes(314159))
        same(came_compressed("UnaryCall", request), [wanted])


def client_compressed_streaming():
    def request(expected, body):
        fields = {"expect_compressed": {"value": expected}, "payload": {"body": body}}
        return message("StreamingInputCallRequest", **fields)

    first = request(True, bytes(27182))
    fails(StatusCode.INVALID_ARGUMENT, lambda: service.StreamingInputCall(iter([first])))
    # grpcio has no switch for one request, but leaves plain one that would not shrink.
    second = request(False, random.Random(0).randbytes(45904))
    reply = service.StreamingInputCall(iter([first, second]), compression=grpc.Compression.Gzip)
    same(reply.aggregated_payload_size, 73086)


def server_compressed_streaming():
    request = ask([31415, 92653])
    request.response_parameters[0].compressed.value = True
    replies = service.StreamingOutputCall(request)
    same([reply.payload.body for reply in replies], [bytes(31415), bytes(92653)])
    same(came_compressed("StreamingOutputCall", request), [True, False])


def large_status():
    for length in [*range(6_000, 18_000, 500), 100_000]:
        request = message("SimpleRequest", response_status={"code": 10, "message": "x" * length})
        text = fails(StatusCode.ABORTED, lambda: service.UnaryCall(request)).details()
        same(len(text) == length or "cut short" in text, True)


def health():
    checks, states = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckResponse
    about = lambda name: health_pb2.HealthCheckRequest(service=name)
    for name in "", "grpc.testing.TestService":
        same(checks.Check(about(name)).status, states.SERVING)
    fails(StatusCode.NOT_FOUND, lambda: checks.Check(about("absent")))
    same(next(checks.Watch(about("absent"))).status, states.SERVICE_UNKNOWN)


def reflection():
    database = ProtoReflectionDescriptorDatabase(channel)
    names = [f"grpc.reflection.{version}.ServerReflection" for version in ("v1", "v1alpha")]
    names = ["grpc.health.v1.Health", *names, "grpc.testing.TestService"]
    same(database.get_services(), names)
    pool = descriptor_pool.DescriptorPool(database)
    for name in names:
        same(pool.FindServiceByName(name).full_name, name)

    # A call that knows its types from reflection alone.
    method = pool.FindServiceByName(names[-1]).methods_by_name["UnaryCall"]
    request, reply = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
    call = channel.unary_unary(
        f"/{names[-1]}/UnaryCall", request.SerializeToString, reply.FromString
    )
    same(call(request(response_size=3)).payload.body, bytes(3))

    question = reflection_pb2.ServerReflectionRequest
    v1 = channel.stream_stream(
        f"/{names[1]}/ServerReflectionInfo",
        question.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    questions = [
        question(file_containing_symbol="grpc.testing.TestService.Absent"),
        question(file_containing_symbol="grpc.testing.TestService.UnaryCall"),
        question(file_by_filename="grpc/testing/empty.proto"),
    ]
    absent, with_imports, alone = v1(iter(questions))
    same(absent.error_response.error_code, StatusCode.NOT_FOUND.value[0])
    same(len(with_imports.file_descriptor_response.file_descriptor_proto), 3)
    same(len(alone.file_descriptor_response.file_descriptor_proto), 1)


with connect(sys.argv[1]) as channel:
    service = stub("TestService")
    for case in sys.argv[2:]:
        globals()[case]()
        print(case, flush=True)
