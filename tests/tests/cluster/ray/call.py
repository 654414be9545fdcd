"""Makes one gRPC call with messages that protoc compiles: call.py PROTOS ADDRESS METHOD TOKEN.

The request is JSON on standard input. The exit status is as grpcurl's: 64 plus the error's code.
"""

import sys
import tempfile
from importlib import resources
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, json_format, message_factory
from grpc_tools import protoc


def compile_messages(folder: str) -> Any:  # noqa: ANN401
    includes = [folder, f"{folder}/third_party", resources.files("grpc_tools") / "_proto"]
    with tempfile.NamedTemporaryFile() as output:
        flags = [f"-I{path}" for path in includes] + ["--include_imports", f"-o{output.name}"]
        if protoc.main(["protoc", *flags, "serve.proto", "config.proto"]) != 0:
            sys.exit("protoc failed")
        files = descriptor_pb2.FileDescriptorSet.FromString(output.read()).file
    return message_factory.GetMessages(files)["proto.RayService"].DESCRIPTOR.file.pool


def main(folder: str, address: str, name: str, token: str) -> None:
    method = compile_messages(folder).FindMethodByName(name.replace("/", "."))
    request = message_factory.GetMessageClass(method.input_type)
    response = message_factory.GetMessageClass(method.output_type)
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary(f"/{name}", request.SerializeToString, response.FromString)
        message = json_format.Parse(sys.stdin.read(), request())
        try:
            print(json_format.MessageToJson(call(message, metadata=[("authorization", token)])))
        except grpc.RpcError as error:
            print(error.details(), file=sys.stderr)
            sys.exit(64 + error.code().value[0])


main(*sys.argv[1:])
