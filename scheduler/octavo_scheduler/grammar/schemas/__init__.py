"""Compiles a JSON Schema to a Lark grammar, every text of which fits the schema.

llguidance's own compiler cannot write every escape, has no negation, and lets a few wrong values
through. Here `reader.py` reads the keywords, `solver.py` reduces them to simple shapes, and
`writer.py` writes a rule for each shape.
"""
