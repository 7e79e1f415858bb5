version: v2
lint:
  use:
    - STANDARD
    - COMMENT_FIELD
  ignore_only:
    # Generate and StreamGenerate take the same request.
    RPC_REQUEST_RESPONSE_UNIQUE:
      - octavo/v1/generation.proto
    RPC_REQUEST_STANDARD_NAME:
      - octavo/v1/generation.proto
breaking:
  use:
    - FILE
