"""The generated stubs, under the names that protoc gives them. They hide any that you generate."""
