"""gRPC's interoperability server on grpcio. It prints its port, and serves until its input ends."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from testing import DETAILS, INITIAL, LEAVE_COMPRESSED, TIME_LEFT, TRAILING
from testing import message, methods, pem, unpack, zeros

CODES = {code.value[0]: code for code in grpc.StatusCode}


def echo_metadata(context):
    received = context.invocation_metadata()
    head = [pair for pair in received if pair.key == INITIAL]
    if context.time_remaining() < 1e6:
        head.append((TIME_LEFT, str(context.time_remaining())))
    context.send_initial_metadata(head)
    context.set_trailing_metadata([pair for pair in received if pair.key == TRAILING])


def echo_status(request, context):
    status = request.response_status
    if status.code:
        if request.payload.body:
            context.set_trailing_metadata([(DETAILS, request.payload.body)])
        context.abort(CODES[status.code], status.message)


def parser(kind):
    """Parses a request, and leaves `expect_compressed` set only if that is disappointed."""

    def parse(raw):
        plain, compressed = unpack(raw)
        request = kind.FromString(plain)
        if hasattr(request, "expect_compressed"):
            request.expect_compressed.value ^= compressed
        return request

    return parse


def check_compressed(request, context):
    if request.expect_compressed.value:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "not compressed as expected")
    return request


def replies(request, context):
    for wanted in request.response_parameters:
        if not wanted.compressed.value:
            context.disable_next_message_compression()
        yield message("StreamingOutputCallResponse", payload=zeros(wanted.size))


class Handlers:
    def EmptyCall(request, context):
        return request

    def UnaryCall(request, context):
        check_compressed(request, context)
        if request.response_compressed.value:
            context.set_compression(grpc.Compression.Gzip)
        echo_metadata(context)
        echo_status(request, context)
        return message("SimpleResponse", payload=zeros(request.response_size))

    def StreamingOutputCall(request, context):
        context.set_compression(grpc.Compression.Gzip)
        return replies(request, context)

    def StreamingInputCall(requests, context):
        size = sum(len(check_compressed(it, context).payload.body) for it in requests)
        return message("StreamingInputCallResponse", aggregated_payload_size=size)

    def FullDuplexCall(requests, context):
        if ("x-report-end", "yes") in context.invocation_metadata():
            context.add_callback(lambda: print("ended", flush=True))
        echo_metadata(context)
        for request in requests:
            echo_status(request, context)
            yield from replies(request, context)


def main():
    handlers = {
        name: getattr(grpc, f"{kind}_rpc_method_handler")(
            getattr(Handlers, name), parser(request), reply.SerializeToString
        )
        for name, kind, request, reply in methods("TestService")
        if hasattr(Handlers, name)
    }
    service = grpc.method_handlers_generic_handler("grpc.testing.TestService", handlers)
    server = grpc.server(ThreadPoolExecutor(8), [service], options=[LEAVE_COMPRESSED])
    if pem("CA"):
        identity = (pem("KEY"), pem("CERTIFICATE"))
        credentials = grpc.ssl_server_credentials([identity], pem("CA"), require_client_auth=True)
        port = server.add_secure_port("127.0.0.1:0", credentials)
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()
    server.stop(None).wait()


main()
