"""gRPC on the event loop, with libnghttp2 for HTTP/2. grpcio hands every message between threads, which costs more."""
