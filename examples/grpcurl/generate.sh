#!/bin/sh
# Prints a whole answer as JSON. The server has reflection, so the two proto flags are optional.
exec grpcurl -plaintext -import-path "$(dirname "$0")/../../protos" -proto octavo/v1/generation.proto \
  -d '{
    "chat": {"messages": [{"role": "user", "content": "Name three rivers."}]},
    "sampling": {"temperature": 0},
    "stopping": {"max_tokens": 40}
  }' "${OCTAVO_ADDRESS:-127.0.0.1:50051}" octavo.v1.GenerationService/Generate
