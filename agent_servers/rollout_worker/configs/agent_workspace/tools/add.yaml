description: Sum two integers.
input_schema:
  type: object
  required: [a, b]
  properties: {a: {type: integer}, b: {type: integer}}
