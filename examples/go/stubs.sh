#!/bin/sh
# Writes the stubs into ./octavo. The M option puts them in your own module, here `example`.
# Then: go mod init example && go mod tidy && go run .
set -e
cd "$(dirname "$0")"
options="module=example,Moctavo/v1/generation.proto=example/octavo"
protoc -I ../../protos --go_out=. --go_opt="$options" --go-grpc_out=. --go-grpc_opt="$options" \
  octavo/v1/generation.proto
