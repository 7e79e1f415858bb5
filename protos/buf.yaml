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
    - FIELD_NO_DELETE_UNLESS_NUMBER_RESERVED
  ignore_only:
    # The worker protocol has a version, and a mismatch is refused. Its numbers are never reused.
    FIELD_NO_DELETE:
      - octavo/worker/v1/worker.proto
    MESSAGE_NO_DELETE:
      - octavo/worker/v1/worker.proto
