"""Writes GGUF files with the gguf package."""

import gguf


def rewrite(source, target, changes=None, **options):
    """Copies a file with other values for some keys. None removes one."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, "", **options)
    writer.kv_data[0].clear()
    changes = changes or {}
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in changes:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in changes.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
