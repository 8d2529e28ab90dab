"""The gRPC server and its client."""

import os

# Read when gRPC loads. By default it prints a line for each failed attempt to connect, which our errors explain once.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
